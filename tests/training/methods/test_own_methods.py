"""Methods and routers written from the manual, and the peers that are written so."""

import ast
import inspect
import pydoc
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import avalanche_isolation
from avalanche_isolation import AdaptCL, GRAPAPlus, IsolatedModel, IsolationError
from avalanche_isolation.allocation import FixedRate, FrozenBase
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.routing import Router
from avalanche_isolation.subnets import Gate, TaskWeights, weights
from avalanche_isolation.training import (
    IsolatingStrategy,
    IsolationPlugin,
    LoRA,
    Piggyback,
    SupSup,
    check_strategy,
)
from tests import helpers as h


@dataclass
class RowScale(TaskWeights):
    gains: torch.Tensor

    def compose(self, shared):
        return shared * self.gains.view(-1, *[1] * (shared.dim() - 1))


class Gains(Gate):
    lr_factor, kind = 1.0, RowScale

    def __init__(self, trial):
        super().__init__()
        self.names = list(trial.layers)
        rows = [torch.ones(len(layer.values)) for layer in trial.layers.values()]
        self.gains = nn.ParameterList(rows)
        self.optimizer = trial.make_optimizer(self.gains)

    def task_weights(self):
        return dict(zip(self.names, map(self.kind, self.gains), strict=True))


def method(gate, allocation=FrozenBase):
    class Policy(ReuseAll):
        def gate(self, trial):
            return gate(trial)

    class Mine(IsolatingStrategy):
        def __init__(self, **options):
            plugin = IsolationPlugin(reuse=Policy(), allocation=allocation())
            super().__init__(isolation=plugin, **options)

    return partial(Mine, train_mb_size=16, train_epochs=3, router=False)


SMALL = {"network": h.cnn, "benchmark": h.two_tasks(count=64)}


@pytest.mark.parametrize("allocation", [FrozenBase, FixedRate])
def test_a_users_kind_of_task_weights_keeps_every_promise(allocation):
    check_strategy(method(Gains, allocation), **SMALL)


def test_a_file_names_a_kind_that_is_not_defined(tmp_path, monkeypatch):
    h.trained(h.toy([(0, 1)], count=16), h.mlp(), method(Gains)).model.save(
        tmp_path / "m"
    )
    monkeypatch.delitem(weights._KINDS, "RowScale")
    with pytest.raises(IsolationError, match=r"kind 'RowScale'.* import the module"):
        IsolatedModel.load(tmp_path / "m", h.mlp())


class Shifts(Gains):
    """It changes the weights in ``forward``, where nothing stores the change."""

    def task_weights(self):
        return {}

    def forward(self, layer, reused, keep):
        return reused + self.gains[self.names.index(layer.name)][:, None] - 1, keep


class Lossy(RowScale):
    def pack(self):
        return {"gains": torch.ones_like(self.gains)}


class Unstorable(RowScale):
    def pack(self):
        return {"gains": self.gains, "layer": nn.ReLU()}


@pytest.mark.parametrize(
    ("gate", "allocation", "message"),
    [
        (Shifts, FrozenBase, "would change when the task is frozen.* task_weights"),
        (Shifts, FixedRate, "would change when the task is frozen"),
        (
            type("Forgets", (Gains,), {"kind": Lossy}),
            FrozenBase,
            "changes when it is packed",
        ),
        (type("Keeps", (Gains,), {"kind": Unstorable}), FrozenBase, "cannot be stored"),
    ],
)
def test_a_task_that_would_change_when_frozen_is_an_error(gate, allocation, message):
    strategy = h.make(method(gate, allocation), h.mlp())
    with pytest.raises(IsolationError, match=message):
        strategy.train(h.two_tasks(count=32).train_stream)
    assert strategy.model.subnetworks == {}
    assert (strategy.clock.train_iterations, strategy.records) == (0, [])


class Soft(Gains):
    """A soft mask that becomes a hard one, as policies of release 0.1 could have."""

    def task_weights(self):
        return {}

    def forward(self, layer, reused, keep):
        return reused * self.gains[self.names.index(layer.name)][
            :, None
        ].sigmoid(), keep


def test_a_soft_mask_may_harden_only_if_training_goes_on():
    h.check_no_forgetting(h.make(method(Soft, FixedRate), h.mlp()), h.two_tasks())
    with pytest.raises(IsolationError, match="would change when the task is frozen"):
        h.trained(h.two_tasks(), h.mlp(), method(Soft))


class Annealed(nn.Sequential):
    def __init__(self, *layers, buffer):
        super().__init__(*layers)
        self.register_buffer("heat", torch.ones(())) if buffer else setattr(
            self, "heat", 1.0
        )

    def forward(self, x):
        if self.training:
            self.heat = self.heat * 1.1
        return super().forward(x) * self.heat


def test_state_in_a_plain_attribute_is_an_error_and_a_buffer_mends_it():
    benchmark = h.toy([(0, 1)], count=32)
    with pytest.raises(IsolationError, match=r"outputs would change.* in a buffer"):
        h.trained(benchmark, Annealed(*h.mlp(), buffer=False))
    h.check_no_forgetting(h.make(h.quick, Annealed(*h.mlp(), buffer=True)), benchmark)


PEERS = [SupSup, partial(Piggyback, mask_lr=1e-3), partial(LoRA, rank=4)]


@pytest.mark.parametrize("peer", PEERS)
def test_the_peers_keep_every_promise(peer):
    check_strategy(
        partial(peer, train_mb_size=16, train_epochs=3, router=False), **SMALL
    )


@pytest.mark.parametrize("peer", [SupSup, Piggyback, LoRA])
def test_the_peers_are_short_and_use_only_public_names(peer):
    source = Path(inspect.getfile(peer)).read_text(encoding="utf-8")
    assert len([line for line in source.splitlines() if line.strip()]) <= 80
    training = avalanche_isolation.training
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and "avalanche_isolation" in node.module:
            # A file inside the package cannot import from its own ``__init__``.
            home = (
                training if ".training." in node.module else pydoc.locate(node.module)
            )
            assert {alias.name for alias in node.names} <= set(home.__all__)


@pytest.mark.slow
def test_the_check_runs_with_its_defaults_and_finds_a_method_that_forgets():
    check_strategy(partial(GRAPAPlus, train_mb_size=16, train_epochs=4))
    with pytest.raises(AssertionError, match="Later training must not change a task"):
        check_strategy(partial(AdaptCL, train_mb_size=16, shared_head=False))


def test_the_check_finds_a_task_that_is_not_learned_and_state_that_is_not_saved():
    class Counting(Gains):
        calls = 0

        def start(self, layers):
            Counting.calls += 1
            self.gains[0].mul_(1 + Counting.calls / 100)

    with pytest.raises(AssertionError, match="Equal seeds must give equal results"):
        check_strategy(method(Counting), **SMALL)
    with (
        pytest.raises(AssertionError, match="task 0 is at chance"),
        pytest.warns(UserWarning),
    ):
        check_strategy(
            partial(h.quick, allocation=FixedRate(0.9999)), **SMALL | {"network": h.mlp}
        )


class Distances(nn.Module):
    def __init__(self, means):
        super().__init__()
        self.register_buffer("means", torch.stack(means))

    def forward(self, features):
        return -torch.cdist(features[0], self.means)


class Pixels(nn.Module):
    def forward(self, x):
        return [x.flatten(1)]


class NearestMean(Router):
    def features(self, kind, network):
        return Pixels()

    def fit(self, features, classes, kind):
        return features[0].mean(0)

    def scorer(self, fits):
        return Distances(fits)


def test_a_users_router_routes_exports_and_is_needed_to_load(tmp_path):
    benchmark = h.two_tasks(labels=[0, 0], count=32)
    model = h.trained(benchmark, h.mlp(), router=NearestMean()).model
    x = torch.cat([h.tensors(experience)[0] for experience in benchmark.test_stream])
    assert model.route(x).tolist() == [0] * 24 + [1] * 24
    assert model.usage().router_bytes == 2 * 192 * 4
    torch.testing.assert_close(model.export()(x), model(x))
    model.save(tmp_path / "model")
    with pytest.raises(
        IsolationError, match=r"router NearestMean.* give that as router="
    ):
        IsolatedModel.load(tmp_path / "model", h.mlp())
    loaded = IsolatedModel.load(tmp_path / "model", h.mlp(), router=NearestMean())
    assert torch.equal(loaded(x), model(x))


def test_a_router_that_cannot_fit_is_refused_before_training():
    router = type("Broken", (NearestMean,), {"fit": lambda *_: 1 / 0})()
    strategy = h.make(h.quick, h.mlp(), router=router, plugins=[h.Interrupt(0)])
    with pytest.raises(IsolationError, match=r"router: it fails.*ZeroDivisionError"):
        strategy.train(h.two_tasks().train_stream)


def test_help_shows_the_inherited_arguments():
    names = list(inspect.signature(GRAPAPlus).parameters)
    assert names[:3] == ["model", "optimizer", "budget"]
    assert {"objective", "device", "evaluator", "precision"} <= set(names)
    declared = avalanche_isolation.training.StrategyOptions.__annotations__
    assert set(names) - set(declared) == {
        "budget",
        "expected_tasks",
        "post_prune_epochs",
    }
    assert ":param optimizer:" in pydoc.render_doc(GRAPAPlus)
