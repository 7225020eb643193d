"""The AdaptCL that is written for Avalanche prunes as the package's does."""

import re
import runpy
import sys
from pathlib import Path

import adaptcl
import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from test_adaptcl import AdaptCLTest  # noqa: F401

from avalanche_isolation import AdaptCL
from tests import helpers as h

FOLDER = Path(adaptcl.__file__).parent


class LastThresholds(SupervisedPlugin):
    """Notes the thresholds of either implementation when a domain ends."""

    def __init__(self):
        self.found = []

    def after_training_exp(self, strategy, **kwargs):
        if isinstance(strategy, AdaptCL):
            rows = strategy.model.engine.active.gates[0].thresholds.values()
        else:
            rows = (weight.thresholds for weight in strategy.adaptcl.weights.values())
        self.found.append(torch.cat([row.detach().flatten() for row in rows]))


@pytest.mark.parametrize("optimizer", [h.sgd, h.adam])
@pytest.mark.parametrize("options", [{}, {"alpha": 0.01}], ids=["default", "paper"])
def test_the_same_thresholds_and_weights(options, optimizer):
    """Without shuffling, and in double precision, nothing is left to chance."""
    pairs = [h.draw(i, range(5), 96, (12,), noise=1, seed=i) for i in range(3)]
    pairs = [(x.double(), y) for x, y in pairs]
    stream, found = h.benchmark_of(pairs, pairs, [0] * 3).train_stream, []
    for kind in AdaptCL, adaptcl.AdaptCL:
        last, net = LastThresholds(), h.mlp(12).double()
        strategy = h.make(kind, net, optimizer, plugins=[last], **options)
        strategy.train(stream, shuffle=False)
        final = strategy.model.export(0) if kind is AdaptCL else net
        found.append([*last.found, *final.parameters()])
    assert all(thresholds.std() > 1e-4 for thresholds in found[0][:3])
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_the_same_accuracy_with_norms_and_shuffling():
    def accuracies(kind, seed):
        benchmark = h.toy([range(4)] * 3, [0] * 3, count=192, noise=2)
        strategy, learned = h.make(kind, h.cnn(), train_epochs=4), []
        torch.manual_seed(seed)
        for index, experience in enumerate(benchmark.train_stream):
            strategy.train(experience)
            x, y = h.draw(index, range(4), 400, noise=2, seed=-1)
            learned.append((strategy.model.eval()(x).argmax(1) == y).float().mean())
        return learned

    ours, theirs = (
        np.mean([accuracies(kind, seed) for seed in range(3)], 0)
        for kind in (AdaptCL, adaptcl.AdaptCL)
    )
    assert theirs.min() > 0.8 and np.abs(ours - theirs).max() < 0.04


@pytest.mark.slow
def test_the_example(capsys):
    runpy.run_path(str(FOLDER / "adaptcl_example.py"), run_name="__main__")
    naive, own = map(float, re.findall(r": ([\d.]+)%", capsys.readouterr().out))
    assert own > naive


@pytest.mark.slow
def test_the_table(tmp_path, monkeypatch, capsys):
    y = np.arange(10) % 2
    x = np.tile(200 * y[:, None, None], (1, 8, 8)).astype("uint8")
    np.savez(tmp_path / "mnist", x_train=x, y_train=y, x_test=x, y_test=y)
    flags = f"--root={tmp_path}", "--npz", "--seeds=1", "--epochs=2"
    monkeypatch.setattr(sys, "argv", ["adaptcl_table.py", *flags])
    runpy.run_path(str(FOLDER / "adaptcl_table.py"), run_name="__main__")
    bwt = re.findall(r"± 0\.0 \| (\S+) \|", capsys.readouterr().out)
    assert len(bwt) == 4 and bwt[0] == "0.0"  # Separate networks forget nothing.
