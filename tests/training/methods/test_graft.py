"""Graft: small changes to a base that never changes."""

import copy
import warnings
from functools import cache, partial

import pytest
import torch
from avalanche.training import Naive
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch import nn

from avalanche_isolation import Graft, GraftPlugin, IsolatedModel, IsolationError
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.reuse import closed_form
from avalanche_isolation.subnets import Classification, Mask, Regression
from avalanche_isolation.training import check_strategy
from tests import helpers as h


def base():
    """Its features are too narrow for a linear head to tell ten digits."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(192, 96),
        nn.BatchNorm1d(96),
        nn.ReLU(),
        nn.Linear(96, 8),
        nn.Linear(8, 3),
    )


@cache
def digits(name="digits", **options):
    return named_benchmark(
        name, image_size=8, train_limit=320, test_limit=200, **options
    )


def grafted(order=(0, 1), optimizer=h.adam, net=base, benchmark=None, **options):
    options = {"budget": 0.2, "train_epochs": 4} | options
    strategy = h.make(Graft, net(), optimizer, **options)
    for index in order:
        torch.rand(index + 1)  # The user's own random stream must not matter.
        strategy.train((benchmark or digits()).train_stream[index])
    return strategy


@pytest.fixture(scope="module")
def model():
    return grafted().model


def hidden(model, index):
    before, after = base().state_dict(), model.export(index).state_dict()
    changed = {n: after[n] != before[n] for n in before if not n.startswith("5.")}
    assert all((after[name][where] == 0).all() for name, where in changed.items())
    return sum(int(where.sum()) for where in changed.values())


def test_hiding_weights_beats_the_closed_form(model):
    closed = grafted([0], budget=0).model
    assert hidden(closed, 0) == 0 < hidden(model, 0) <= 0.2 * (192 + 8) * 96
    assert h.accuracy(closed, digits(), 0) > 0.4
    assert h.accuracy(model, digits(), 0) > h.accuracy(closed, digits(), 0) + 0.1


def test_an_easier_task_hides_less():
    benchmark = h.toy(((0, 1, 2),) * 2, count=320, noise=0.9)
    easy = grafted([0], benchmark=benchmark).model
    assert 0 < hidden(easy, 0) < 0.8 * hidden(grafted([0]).model, 0)


def test_a_solved_task_is_a_head_and_takes_no_step():
    benchmark = h.two_tasks(noise=0.1)
    strategy = grafted(benchmark=benchmark)
    assert strategy.clock.train_iterations == 0
    assert h.accuracy(strategy.model, benchmark, 0) == 1
    assert [task.private for task in strategy.model.usage().tasks] == [27, 18]


def test_validation_ends_a_task_that_cannot_be_learned():
    x = torch.randn(160, *h.IMAGE, generator=torch.Generator().manual_seed(0))
    pairs = [(x, torch.arange(160) % 2)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        strategy = grafted(
            [0], benchmark=h.benchmark_of(pairs, pairs, [0]), train_epochs=40
        )
    assert 0 < strategy.clock.train_iterations <= 9 * 8


def test_neither_order_nor_optimizer_changes_a_bit(model):
    other = grafted((1, 2, 0), partial(h.sgd, lr=10)).model
    other.forget(1)
    assert h.same_logits(model, other, digits(), [0, 1])
    x = h.tensors(digits().test_stream[0])[0]
    assert torch.equal(model(x), other(x))
    assert torch.equal(model.route_scores(x), other.route_scores(x)[:, [2, 0]])
    assert torch.equal(model.familiarity(x), other.familiarity(x))


def test_the_users_network_and_random_stream_are_left_alone():
    strategy = h.make(Graft, net := base(), budget=0.2, train_epochs=1)
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    strategy.train(digits().train_stream[0])
    assert torch.equal(state, torch.get_rng_state())
    kept = [name for name in before if not name.startswith("5.")]
    assert all(torch.equal(before[name], net.state_dict()[name]) for name in kept)


def test_the_plugin_equals_the_strategy(model):
    net = IsolatedModel(base())
    options = {"plugins": [GraftPlugin(budget=0.2)], "train_epochs": 4}
    h.make(Naive, net, criterion=nn.CrossEntropyLoss(), **options).train(
        digits().train_stream[0]
    )
    assert h.accuracy(net.eval(), digits(), 0) > h.accuracy(model, digits(), 0) - 0.08


def test_the_routed_export_needs_only_torch(model):
    x = torch.cat([h.tensors(e)[0][:20] for e in digits().test_stream])
    exported = model.export()
    torch.testing.assert_close(exported(x), model(x))
    assert "avalanche" not in str({type(m).__module__ for m in exported.modules()})


@pytest.mark.slow
def test_graft_keeps_the_promises():
    check_strategy(partial(Graft, budget=0.1, train_epochs=3))


@pytest.mark.parametrize("objective", ["regression", "multilabel"])
def test_other_objectives_start_from_a_closed_form(objective):
    benchmark = digits(f"digits-{objective}")
    options = {"net": partial(h.mlp, width=96), "objective": objective}
    model = grafted([1], benchmark=benchmark, budget=0, **options).model
    x, y, _ = zip(*benchmark.test_stream[1].dataset, strict=True)
    assert model.objective.score(model(torch.stack(x), 1), torch.stack(y)) > 0.8


def test_a_frozen_backbone_gets_the_closed_form_and_a_frozen_head_is_refused():
    def frozen(layers):
        net = base()
        net[layers].requires_grad_(False)
        return net

    model = grafted([0], net=partial(frozen, slice(5))).model
    assert h.same_logits(model, grafted([0], budget=0).model, digits(), [0])
    with pytest.raises(IsolationError, match="head"):
        grafted([1], net=partial(frozen, 5), benchmark=h.two_tasks())


def test_the_leave_one_out_error_is_that_of_refitting(monkeypatch):
    monkeypatch.setattr(closed_form, "_PENALTIES", [0.5])
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(30, 6, generator=generator)
    y = x[:, :1] + torch.randn(30, 1, generator=generator)
    fit = closed_form.fit_head(nn.Linear(6, 1), x, y, Regression(), [0])
    ridge = Ridge(0.5 * float((x - x.mean(0)).square().sum()) / 6)
    rest = [torch.arange(30) != i for i in range(30)]
    guesses = [ridge.fit(x[r], y[r]).predict(x[~r]).item() for r in rest]
    expected = Regression().score(torch.tensor(guesses)[:, None], y)
    assert fit.error == pytest.approx(1 - float(expected), abs=1e-4)
    weight = torch.tensor(ridge.fit(x, y).coef_).float().view(1, 6)
    torch.testing.assert_close(fit.weight, weight, atol=1e-3, rtol=0)


def test_a_head_with_absent_classes_is_fitted_in_its_own_rows():
    x, y = h.draw(0, (4, 7), 40, shape=(6,), noise=0.1)
    fit = closed_form.fit_head(nn.Linear(6, 8), x, y, Classification(), [4, 7])
    assert torch.equal(
        (x @ fit.weight.T + fit.bias)[:, [4, 7]].argmax(1), (y == 7).long()
    )
    assert fit.weight.count_nonzero(1).nonzero().flatten().tolist() == [4, 7]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sets(st.integers(0, 1499)) | st.sampled_from([{254, 510, 767}, set(range(1500))])
)
def test_a_mask_comes_back_from_its_compressed_form(places):
    bits = (
        torch.ones(1500).index_fill(0, torch.tensor([*places]).long(), 0).view(30, 50)
    )
    assert torch.equal(Mask.unpack(Mask(bits).pack(), bits).bits, bits)


@pytest.mark.parametrize("share", [0.002, 0.02, 0.5])
def test_a_mask_takes_little_more_than_its_entropy(share):
    bits = torch.rand(500_000, generator=torch.Generator().manual_seed(0)) > share
    entropy = torch.distributions.Bernoulli(share).entropy() * len(bits) / 0.693 / 8
    assert Mask(bits).pack()["zeros"].nbytes < 1.25 * entropy
