"""Stored runs on pretrained bases, runs with an open task, and what they answer.

`python -m tests.formats.runs FOLDER` writes them with the installed release. The
folder of a released format version is never written again.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from avalanche.benchmarks.scenarios.online import split_online_stream

from avalanche_isolation import training
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.models import Backbone
from tests import helpers as h
from tests.formats import bases

TASKS = [["ant", "bee", "cat"], ["dog", "elk"], ["fox", "gnu", "hen"]]
OPTIONS = {"Graft": {"budget": 0.3}, "LoRA": {"rank": 2}}
PRETRAINED = [(m, base) for m in OPTIONS for base in ("bert", "sentences", "dinov2")]
ONLINE = ["GRAPAPlus", "RoutedAdaptCL", "Graft"]
#: The online runs are saved after so many batches, in the second of three tasks.
SAVED_AFTER = 18


def network(base):
    return Backbone.open(bases.FOLDER / base).classifier(3)


def strategy(method, base):
    torch.manual_seed(0)
    return h.make(getattr(training, method), network(base), **OPTIONS[method])


def benchmark(base, folder):
    write, suffix = (bases.pictures, "") if base == "dinov2" else (bases.table, ".csv")
    sources = [write(folder / f"{i}{suffix}", names) for i, names in enumerate(TASKS)]
    return heterogeneous_benchmark(sources, backbone=Backbone.open(bases.FOLDER / base))


def probe(base):
    """A batch that is prepared already. Some of its texts are padded."""
    if base == "dinov2":
        return torch.arange(4 * 3 * 16 * 16.0).view(4, 3, 16, 16).square().sin()
    rows = [[2, 5, 5, 13, 6, 3], [2, 8, 9, 8, 3, 0], [2, 7, 3, 0, 0, 0]]
    ids = torch.tensor(rows)
    masks = {"token_type_ids": torch.zeros_like(ids), "attention_mask": ids.sign()}
    return {"input_ids": ids, **masks}


@torch.no_grad()
def answers(model, x, labels=(0, 1)):
    found = {f"task {label}": model.eval()(x, label).tolist() for label in labels}
    return found | {"route scores": model.route_scores(x)[:, :2].tolist()}


def online_tasks():
    return [h.draw(task, (0, 1, 2), 320, (12,), seed=task) for task in range(3)]


def online_batches():
    """Thirty batches without task labels or boundaries."""
    stream = h.benchmark_of(online_tasks(), online_tasks(), [0] * 3).train_stream
    return list(split_online_stream(stream, 32, access_task_boundaries=False, seed=0))


def online_strategy(method):
    options = {"train_epochs": 1, "train_mb_size": 32, "evaluator": None}
    options |= OPTIONS.get(method, {})
    net = h.mlp(12, 24)
    return h.make(getattr(training, method), net, lambda n: h.adam(n, 2e-2), **options)


@torch.no_grad()
def online_answers(model):
    """The routed outputs for samples of the finished task, and of the open one."""
    x = torch.cat([x[:3] for x, _ in online_tasks()[:2]])
    return {"routed": model.eval()(x).tolist()}


def unlike_images():
    """Two tasks that are large and unlike enough for the small router."""
    return h.two_tasks(count=256)


@torch.no_grad()
def small_router_answers(model):
    return answers(model, torch.arange(3 * 192.0).view(3, *h.IMAGE).square().sin())


def write(folder):
    expected = {}
    for method, base in PRETRAINED:
        run = strategy(method, base)
        with (
            tempfile.TemporaryDirectory() as data,
            # So Graft keeps its masks, though on a random base they gain little.
            mock.patch("avalanche_isolation.reuse.grafting._MARGIN", -9),
        ):
            run.train(benchmark(base, Path(data)).train_stream[:2])
        run.save(folder / f"{method}-{base}.safetensors")
        expected[f"{method}-{base}"] = answers(run.model, probe(base))
    for method in ONLINE:
        run = online_strategy(method)
        run.train(online_batches()[:SAVED_AFTER])
        assert len(run.boundaries) == len(run.model.subnetworks) == 1
        run.save(folder / f"{method}-open.safetensors")
        expected[f"{method}-open"] = online_answers(run.model)
    run = h.trained(unlike_images(), h.mlp(width=8))
    run.save(folder / "small-router.safetensors")
    expected["small-router"] = small_router_answers(run.model)
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
