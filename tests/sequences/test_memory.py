"""Methods on a frozen base: checkpointing, bfloat16, chosen layers and gradients."""

import copy
from functools import partial

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from avalanche_isolation import Graft
from avalanche_isolation.benchmarks import texts_of
from avalanche_isolation.evaluation.answers import answer_scores
from avalanche_isolation.reuse.grafting import _ScoredMask
from avalanche_isolation.subnets import LowRank
from avalanche_isolation.subnets.active.deferred import DeferredWeight
from avalanche_isolation.training import LoRA
from tests import helpers as h
from tests.sequences import tiny

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("kind", [LowRank, _ScoredMask])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, b: F.linear(x[None], w, b).relu_(),
        lambda x, w, b: torch.addmm(b, x, w),
        lambda x, w, b: x @ w[:, :2].to(w.dtype) + b[:2],
    ],
    ids=["linear", "as in GPT-2", "any other"],
)
def test_a_deferred_weight_has_the_gradients_of_a_composed_one(kind, layer):
    x, bias = (torch.randn(s, requires_grad=True) for s in ((3, 4), (4,)))
    base, (first, second) = torch.randn(4, 4), torch.randn(2, 4, 4).unbind()
    change = kind(
        first.requires_grad_(), second if kind is LowRank else torch.tensor(0)
    )
    weights = change.compose(base), DeferredWeight.of(base, change)
    outputs = [layer(x, weight, bias) for weight in weights]
    gradients = [
        torch.autograd.grad(o.square().sum(), (x, bias, first)) for o in outputs
    ]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def one_epoch(method, net, folder, **options):
    torch.manual_seed(0)
    strategy = tiny.strategy(method, net, train_epochs=1, router=False, **options)
    strategy.train(tiny.stream(folder, train_limit=31).train_stream[0])
    return strategy.model.export(0).state_dict()


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize(
    ("method", "kind", "reentrant"),
    [("Graft", "llama", False), slow("LoRA", "t5", False), slow("LoRA", "gpt2", True)],
)
def test_activation_checkpointing_changes_no_weight(method, kind, reentrant, folders):
    plain, net = (tiny.network(folders[kind]) for _ in range(2))
    net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    before = copy.deepcopy(net.state_dict())
    learned = [one_epoch(method, each, folders[kind]) for each in (plain, net)]
    torch.testing.assert_close(*learned)
    assert not all(torch.equal(before[name], learned[1][name]) for name in before)


class Checkpointed(nn.Sequential):
    fails = False

    def body(self, x):
        if self.fails and torch._C._current_graph_task_id() >= 0:
            raise MemoryError
        return nn.Sequential(*list(self)[:-1])(x)

    def forward(self, x):
        return self[-1](checkpoint(self.body, x, use_reentrant=False))


def with_batch_norm(kind):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    return kind(*layers, nn.Linear(144, 3))


@pytest.mark.slow
def test_a_recomputed_norm_keeps_its_mode_and_a_failure_leaves_no_trace(monkeypatch):
    monkeypatch.setattr("avalanche_isolation.reuse.Grafting._share", lambda *_: 0.3)
    monkeypatch.setattr("avalanche_isolation.reuse.Grafting._patience", lambda *_: None)
    first = h.two_tasks().train_stream[0]
    plain, other = (
        h.make(Graft, with_batch_norm(k)) for k in (nn.Sequential, Checkpointed)
    )
    own = list(other.model.module.parameters())[:-2]
    other.plugins.insert(0, breaker := SupervisedPlugin())
    breaker.before_backward = lambda *_, **__: vars(other.model.module).update(
        fails=True
    )
    with pytest.raises(MemoryError):
        other.train(first)
    assert all(
        a is b for a, b in zip(own, other.model.module.parameters(), strict=False)
    )
    other.model.module.fails = False
    other.plugins.remove(breaker)
    for strategy in plain, other:
        strategy.train(first)
    assert plain.model.predictor.store.get(0).changes
    torch.testing.assert_close(
        *(s.model.export(0).state_dict() for s in (plain, other))
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["LoRA", "Graft"])
def test_a_base_in_bfloat16_learns_and_stays_so(method, folders):
    net = tiny.network(folders["llama"]).bfloat16()
    benchmark, strategy = tiny.stream(folders["llama"]), tiny.strategy(method, net)
    strategy.train(benchmark.train_stream[0])
    texts, accepted = texts_of(benchmark.test_stream[0])
    assert answer_scores(strategy.model.generate(texts), accepted).exact_match > 0.9
    assert {p.dtype for p in strategy.model.export(0).parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("method", "given"), [("LoRA", ["q_proj"]), slow("Graft", r".*\.q_proj")]
)
def test_only_the_chosen_layers_change(method, given, folders):
    net = tiny.network(folders["llama"])
    before = copy.deepcopy(net.state_dict())
    after = one_epoch(method, net, folders["llama"], target_modules=given)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == [name for name in before if "q_proj" in name]


@pytest.mark.slow
def test_alpha_scales_the_product(folders):
    """After one step of Adam, the factors are the same whatever the scale."""
    base = tiny.network(folders["gpt2"]).state_dict()
    name, options = "transformer.h.0.mlp.c_fc.weight", {"rank": 2, "train_mb_size": 32}
    usual, scaled = (
        one_epoch(
            LoRA, tiny.network(folders["gpt2"]), folders["gpt2"], alpha=a, **options
        )
        for a in (None, 6)
    )
    ratio = (scaled[name] - base[name]).norm() / (usual[name] - base[name]).norm()
    assert float(ratio) == pytest.approx(3, rel=0.01)
