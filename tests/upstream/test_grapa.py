"""The GRAPA that is written for Avalanche decides as the package's does."""

import re
import runpy
import sys
from pathlib import Path

import grapa
import numpy as np
import pytest
import torch
from test_grapa import GRAPATest  # noqa: F401
from torch import nn

from avalanche_isolation import GRAPA
from avalanche_isolation.allocation import a2c, environment
from tests.helpers import accuracy, benchmark_of, draw, logits, make, toy

pytestmark = pytest.mark.slow
FOLDER = Path(grapa.__file__).parent
RATES = 0.2, 0.5, 0.7, 0.8, 0.9, 0.99


def network():
    """A first layer that is tiny, two that differ in size, a norm and a head."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 3, 1),
        nn.Flatten(),
        nn.Linear(192, 48, bias=False),
        nn.LayerNorm(48),
        nn.ReLU(),
        nn.Linear(48, 32),
        nn.ReLU(),
        nn.Linear(32, 4),
    )


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.03, momentum=0.9, weight_decay=0.01)


def test_the_same_votes_observations_rewards_and_outputs(monkeypatch):
    """Nothing is left to chance: no shuffling, and the same rates in every search."""
    observations = []

    def try_rates(agent, env):
        observations.append(env.reset()[0])
        observations.extend(env.step(np.array([rate]))[0] for rate in RATES)

    monkeypatch.setattr(torch, "randperm", lambda n, **_: torch.arange(n))
    monkeypatch.setattr(a2c.A2CAgent, "run_episode", try_rates)
    monkeypatch.setattr(grapa.A2CAgent, "run_episode", try_rates)
    benchmark = toy([range(4)] * 3, count=160, noise=3)
    ours, theirs = (make(kind, network(), sgd) for kind in (GRAPA, grapa.GRAPA))
    ours.train(benchmark.train_stream)
    theirs.train(benchmark.train_stream)

    np.testing.assert_allclose(*np.split(np.array(observations), 2), atol=1e-4)
    for task, record in enumerate(ours.records):
        probes = [(p.rate, p.accuracy, p.reward) for p in record.probes]
        np.testing.assert_allclose(probes, theirs.grapa.probes[task], atol=1e-6)
        owners = theirs.model.tasks[task]["owners"]
        assert len(record.votes) == task * len(owners)
        for vote in record.votes:
            cosines = theirs.grapa.cosines[task][vote.layer][vote.subnetwork]
            np.testing.assert_allclose(vote.cosines, cosines, atol=1e-3)
            assert vote.reused == (vote.subnetwork in owners[vote.layer])
        outputs = (logits(s.model.eval(), benchmark, task) for s in (ours, theirs))
        torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)
    assert {vote.reused for r in ours.records for vote in r.votes} == {True, False}


def test_the_agents_propose_the_same_rates_for_as_long():
    def search(agent, env):
        torch.manual_seed(0)
        agent, rates = agent(), []
        env = env(lambda rate: 0.9 - rate**4, 0.9, (0.3, 0.5, 0.7), alpha=5, beta=1.5)
        for _ in range(4):
            agent.run_episode(env)
            rates += [probe.rate for probe in env.probes]
        return rates

    ours = search(a2c.A2CAgent, environment.PruningEnv)
    assert search(grapa.A2CAgent, grapa.PruningEnv) == pytest.approx(ours, abs=1e-3)


def test_the_same_accuracy_within_the_noise():
    train, test = (
        [draw(task, range(4), 240, noise=2.5, seed=seed + task) for task in range(3)]
        for seed in (0, 10)
    )
    benchmark = benchmark_of(train, test, range(3))

    def mean_accuracy(kind, seed):
        net = network()
        torch.manual_seed(seed)
        strategy = make(kind, net, train_mb_size=32)
        strategy.train(benchmark.train_stream)
        return np.mean([accuracy(strategy.model, benchmark, task) for task in range(3)])

    ours, theirs = (
        [mean_accuracy(kind, seed) for seed in range(3)]
        for kind in (GRAPA, grapa.GRAPA)
    )
    assert min(theirs) > 0.85 and abs(np.mean(ours) - np.mean(theirs)) < 0.02


def test_the_example(capsys):
    runpy.run_path(str(FOLDER / "grapa_example.py"), run_name="__main__")
    assert re.search(r"accuracy: 9\d\.\d%\nforgetting: 0\.0%", capsys.readouterr().out)


def test_the_table(tmp_path, monkeypatch, capsys):
    y = np.arange(10) % 2
    x = (200 * y[:, None, None] + np.random.randint(50, size=(10, 8, 8))).astype(
        "uint8"
    )
    for name in "mnist", "fashion_mnist", "kmnist", "tiny_imagenet":
        np.savez(tmp_path / name, x_train=x, y_train=y, x_test=x, y_test=y)
    flags = f"--root={tmp_path}", "--npz", "--seeds=1", "--epochs=2", "--width=4"
    monkeypatch.setattr(sys, "argv", ["grapa_table.py", *flags])
    runpy.run_path(str(FOLDER / "grapa_table.py"), run_name="__main__")
    used = re.findall(r"± 0\.0 \| (\d+)% \|", capsys.readouterr().out)
    assert len(used) == 4 and used[2:] == ["68", "400"]  # 1 - 0.75 ** 4, and four.
