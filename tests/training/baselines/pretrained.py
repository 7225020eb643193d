"""Stored runs of the baselines on pretrained bases, and what they answer.

`python -m tests.training.baselines.pretrained FOLDER BASE` writes those of one base
with the installed release. `samples/v2` is never written again: it is from 0.2.0, with
transformers 4.45 for DINOv2.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.models import Backbone
from avalanche_isolation.training import baselines
from tests import helpers as h
from tests.formats import bases, runs

#: One for each way in which a baseline holds its network.
OPTIONS = {
    "FairEWC": {},
    "FairPackNet": {"expected_tasks": 2},
    "Independent": {},
    "FairLwF": {"shared_head": True},
    "StreamingLDA": {},
}
ONE_HEAD = "FairLwF", "StreamingLDA"
TASKS = [["ant", "bee"], ["cat", "dog"]]


def strategy(name, base):
    torch.manual_seed(0)
    network = Backbone.open(bases.FOLDER / base).classifier(4)
    options = {"train_epochs": 2, **OPTIONS[name]}
    method = getattr(baselines, name)
    return h.make(
        method, network, lambda net: torch.optim.Adam(net.parameters(), 1e-2), **options
    )


def stream(name, base, folder):
    write, suffix = (bases.pictures, "") if base == "dinov2" else (bases.table, ".csv")
    sources = [write(folder / f"{i}{suffix}", c, 10) for i, c in enumerate(TASKS)]
    return heterogeneous_benchmark(
        sources,
        backbone=Backbone.open(bases.FOLDER / base),
        scenario="class" if name in ONE_HEAD else "task",
    ).train_stream


@torch.no_grad()
def answers(name, base, model):
    model, x = model.eval(), runs.probe(base)
    if name == "FairLwF":
        return (model(**x) if isinstance(x, dict) else model(x)).logits
    return model(x) if name in ONE_HEAD else model(x, 0)


def write(folder, base):
    expected = {}
    for name in OPTIONS:
        run = strategy(name, base)
        with tempfile.TemporaryDirectory() as data:
            run.train(stream(name, base, Path(data))[0])
        run.save(folder / f"{name}-{base}.safetensors")
        expected[name] = answers(name, base, run.model).tolist()
    (folder / f"{base}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2])
