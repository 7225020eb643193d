"""t5-small on SuperNI: training, memory, generation and routing. It needs ``peft``."""

from __future__ import annotations

import ctypes
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from avalanche_isolation import Graft
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.engine.routes import fit_route
from avalanche_isolation.models import Backbone
from avalanche_isolation.models.sequences.networks import language_model
from avalanche_isolation.routing import Network
from avalanche_isolation.routing.base import features_of
from avalanche_isolation.subnets import prompts
from avalanche_isolation.training import LoRA
from avalanche_isolation.training.stock.experiences import Samples
from benchmarks.language import ORDER, write_tables
from benchmarks.protocols.language.rivals import ALPHA, add_lora
from benchmarks.speed.memory import megabytes
from benchmarks.speed.rivals import build
from benchmarks.speed.timing import Ratios, StepTimer, Turns, alternate

MODEL, BATCH, EPOCHS = "google-t5/t5-small", 16, 3
_SHORT = ("sst2", "emotions", "sentiment140", "sciq")
_MMAP_THRESHOLD = -3, 2**17  # For mallopt: a freed tensor leaves the resident set.


def _network() -> Any:
    return language_model(Backbone.open(MODEL)).network


def _stream(
    data_root: str, names: Any, kind: str = "instructed", **options: Any
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write_tables(Path(data_root), Path(folder))
        return heterogeneous_benchmark(
            [Path(folder, kind, name) for name in names],
            backbone=MODEL,
            objective="generation",
            **{"max_length": 64} | options,
        )


def _strategy(method: Any, net: Any, **options: Any) -> Any:
    return build(method, net, objective="generation", train_mb_size=BATCH, **options)


def _plain_loop(net: Any, data: Any, epochs: int, step: Callable[[], Any]) -> None:
    trained = [p for p in net.train().parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=1e-4, fused=True)
    for _ in range(epochs):
        for x, _, _ in batch_loader(data, batch_size=BATCH, shuffle=True):
            net(**x).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step()


def training(data_root: str) -> Ratios:
    """All of ``train`` on 192 samples, checks and route too, against plain loops."""
    (experience,), ratios = (
        _stream(data_root, _SHORT[:1], train_limit=192).train_stream,
        {},
    )
    for name, method in {
        "LoRA / PEFT's LoRA": partial(LoRA, alpha=ALPHA),
        "Graft / full fine-tuning": Graft,
    }.items():
        timer, rival = StepTimer(turns := Turns(1)), _network()
        strategy = _strategy(method, _network(), train_epochs=EPOCHS, plugins=[timer])
        if method is not Graft:
            add_lora(rival)
        theirs = partial(_plain_loop, rival, experience.dataset, EPOCHS, turns.step)
        times = turns.run(
            {"ours": partial(strategy.train, experience), "theirs": theirs}
        )
        step = times["theirs"] / (EPOCHS * len(experience.dataset) / BATCH)
        full = sorted(timer.steps[0])[len(timer.steps[0]) // 2]
        ratios[f"a whole run of {name}"] = [times["ours"] / times["theirs"]]
        ratios[f"a step of {name}"] = [full / step]
    return ratios


def _peak(data_root: str, method: Any, checkpointing: bool = False) -> float:
    """From before the network is loaded, over a whole run of two steps."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    ctypes.CDLL(None).mallopt(*_MMAP_THRESHOLD)
    (experience,) = _stream(data_root, _SHORT[:1], train_limit=36).train_stream
    level, net = megabytes("VmRSS"), _network()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    if checkpointing:
        net.gradient_checkpointing_enable()
    if method is None:
        _plain_loop(net, experience.dataset, 1, lambda: None)
    else:
        _strategy(method, net).train(experience)
    return megabytes("VmHWM") - level


def memory(data_root: str) -> Ratios:
    """Peak resident memory, each in a new process."""
    with multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        full, graft, checkpointed = (
            pool.apply(_peak, (data_root, *case))
            for case in ((None,), (Graft,), (Graft, True))
        )
    against = "full fine-tuning with Adam"
    return {
        f"peak memory of Graft / {against}": [graft / full],
        f"the same with activation checkpointing / {against}, without": [
            checkpointed / full
        ],
    }


def generating(data_root: str) -> Ratios:
    """Routed generation of 32 tokens, with four tasks that each hide some weights."""
    benchmark = _stream(data_root, _SHORT, train_limit=BATCH)
    strategy, bare = _strategy(Graft, _network()), _network()
    strategy.train(benchmark.train_stream)
    options, ratios = {"max_new_tokens": 32, "min_new_tokens": 32}, {}
    samples = [
        [*map(e.dataset.__getitem__, range(BATCH))] for e in benchmark.test_stream
    ]
    join = benchmark.test_stream[0].dataset.collate_fn
    for name, chosen in {
        "one prompt": samples[0][:1],
        "16 prompts of one task": samples[0],
        "16 prompts of four tasks": [s for own in samples for s in own[:4]],
    }.items():
        x = prompts.prompts_of(join(chosen)[0])
        ratios[f"{name} / the bare model"] = alternate(
            partial(strategy.model.generate, x, **options),
            partial(bare.generate, **x, **options),
            3,
        )
    return ratios


def routing(data_root: str) -> Ratios:
    """The 15 tasks' test prompts, under routes that are fitted to 128 prompts each.

    A route reads only the base, so one step on one task gives all that it needs.
    """
    figures = {}
    strategy = _strategy(LoRA, _network())
    strategy.train(_stream(data_root, _SHORT[:1], train_limit=2).train_stream)
    predictor = strategy.model.predictor
    router, store, objective = predictor.router, predictor.store, predictor.objective
    for kind, words in {"instructed": "with", "plain": "without"}.items():
        benchmark = _stream(data_root, ORDER, kind, max_length=160, train_limit=128)
        data = (Samples(e.dataset, 64, objective)() for e in benchmark.train_stream)
        routes = [fit_route(router, store, own, objective)[0] for own in data]
        reader, shares = router.reader(routes, Network(store)), []
        for task, experience in enumerate(benchmark.test_stream):
            rows = experience.dataset.direct
            features = features_of(reader.features, rows.batch(range(len(rows)))[0])
            unknown = reader.familiarity(features) < 0
            others = unknown.index_fill(1, torch.tensor(task), True)
            right = reader.score(features).tasks.argmax(1) == task
            shares.append(
                torch.stack([right, unknown.all(1), others.all(1)]).float().mean(1)
            )
        names = (
            "routed right",
            "called unknown",
            "called unknown if its task is left out",
        )
        for name, share in zip(
            names, torch.stack(shares).mean(0).tolist(), strict=True
        ):
            figures[f"{name}, {words} the instruction (%)"] = [100 * share]
    return figures
