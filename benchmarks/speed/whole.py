"""Whole runs: loading, votes, searches, pruning and the router included."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from avalanche.training import Naive
from torch import Tensor, nn

from avalanche_isolation import GRAPA, GRAPAPlus
from avalanche_isolation.allocation import A2CSearch
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import LeNet5, LightCNN
from avalanche_isolation.training import IsolatedPackNet
from benchmarks.speed.rivals import BATCH, build
from benchmarks.speed.timing import Ratios, StepTimer, Turns, seconds


class _TimedSearch(A2CSearch):
    """Adds up the search's time outside its probes, which is the agent's."""

    spent = 0.0

    def _explore(self, env: Any) -> None:
        probe, found = env.evaluate, []

        def evaluate(rate: float) -> float:
            self.spent -= seconds(lambda: found.append(probe(rate)))
            return found[-1]

        env.evaluate = evaluate
        whole = seconds(partial(super()._explore, env))
        self.spent += whole


def methods(data_root: str, repeats: int = 3) -> Ratios:
    """MFKT as the manual's results have it: ``cnn8``, 6,000 images, nine epochs."""
    ratios: Ratios = defaultdict(list)
    for seed in range(repeats):
        mfkt = named_benchmark("mfkt", data_root=data_root, train_limit=6000, seed=seed)
        turns, search, jobs = Turns(32), _TimedSearch(), {}
        grapa = partial(GRAPA, allocation=search)
        for name, method in {"naive": Naive, "grapa": grapa, "plus": GRAPAPlus}.items():
            torch.manual_seed(seed)
            net = LightCNN(8, num_classes=mfkt.n_classes)
            strategy = build(method, net, train_epochs=9, plugins=[StepTimer(turns)])
            jobs[name] = partial(strategy.train, mfkt.train_stream)
        times = turns.run(jobs)
        ratios["grapa"].append(times["grapa"] / times["naive"])
        ratios["agent"].append(search.spent / times["grapa"])
        ratios["grapa-plus"].append(times["plus"] / times["naive"])
    return ratios


def _by_hand(net: nn.Module, x: Tensor, y: Tensor, turns: Turns) -> None:
    optimizer = torch.optim.Adam(net.parameters(), lr=2e-3, fused=True)
    for rows in torch.randperm(len(x)).split(BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
        turns.step()


def epoch(data_root: str, repeats: int = 5) -> Ratios:
    """Each Permuted MNIST task after the first is an epoch of 12,000 images."""
    benchmark = named_benchmark(
        "permuted-mnist",
        data_root=data_root,
        train_limit=12000,
        n_experiences=1 + repeats,
    )
    turns, network = Turns(16), partial(LeNet5, in_channels=1)
    timer, ratios = StepTimer(turns), []
    options = {"router": False, "post_prune_epochs": 0, "evaluator": None}
    strategy = build(IsolatedPackNet, network(), plugins=[timer], **options)
    for experience in benchmark.train_stream:
        x, y, _ = experience.dataset.collate_fn(list(experience.dataset))
        jobs = {
            "ours": partial(strategy.train, experience),
            "by hand": partial(_by_hand, network(), x, y, turns),
        }
        by_hand = turns.run(jobs)["by hand"]
        ratios.append(timer.last_epoch / by_hand)
    return {"epoch": ratios[1:]}
