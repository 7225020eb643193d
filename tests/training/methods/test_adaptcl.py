"""Thresholds, their surrogate gradient, and the ways in which they rise."""

import math
from pathlib import Path

import pytest
import torch
from avalanche.core import SupervisedPlugin

from avalanche_isolation import AdaptCL, IsolationError, RoutedAdaptCL
from avalanche_isolation.allocation.scheduled_thresholds import SmallAdditions
from avalanche_isolation.allocation.thresholds import UnitStep
from avalanche_isolation.models import LeNet5
from avalanche_isolation.training import PackNetStar
from tests import helpers as h
from tests.formats import samples
from tests.zoo import Recurrent


def test_the_surrogate_gradient():
    x = torch.tensor([0, 0.1, -0.25, 0.4, -0.7, 1, -1.01, 3], requires_grad=True)
    mask = UnitStep.apply(x)
    (3 * mask).sum().backward()
    assert mask.tolist() == [1, 1, 0, 1, 0, 1, 0, 1]
    assert (x.grad / 3).tolist() == pytest.approx([2, 1.6, 1, 0.4, 0.4, 0.4, 0, 0])


def test_gradients_of_a_weight_and_its_threshold():
    weight = torch.tensor([[0.5, -0.1]], requires_grad=True)
    threshold = torch.tensor([[0.2]], requires_grad=True)
    (weight * UnitStep.apply(weight.abs() - threshold)).sum().backward()
    # The slopes are 0.8 at 0.3 and 1.6 at -0.1.
    assert weight.grad[0].tolist() == pytest.approx([1 + 0.5 * 0.8, 0.1 * 1.6])
    assert threshold.grad.item() == pytest.approx(-(0.5 * 0.8 - 0.1 * 1.6))


class Start(SupervisedPlugin):
    """Notes the sparsity loss and the free weights at each experience's first step."""

    def __init__(self):
        self.penalties, self.largest_free = [], []

    def before_backward(self, strategy, **kwargs):
        self.plain = strategy.loss.item()

    def after_backward(self, strategy, **kwargs):
        if strategy.clock.train_exp_iterations == 0:
            self.penalties.append(strategy.loss.item() - self.plain)
            free = strategy.model.ownership()["1.weight"] < 0
            self.largest_free.append(strategy.model.module[1].weight[free].abs().max())


def domains(count=2):
    return h.toy([(0, 1, 2)] * count, [0] * count)


@pytest.mark.parametrize(
    ("alpha", "optimizer", "weight"),
    [("auto", h.sgd, 10 / (96 * 3)), ("auto", h.adam, 60 / (96 * 3)), (1, h.adam, 1)],
)
def test_each_experience_starts_at_zero_thresholds(alpha, optimizer, weight):
    start = Start()
    options = {"alpha": alpha, "optimizer": optimizer, "plugins": [start]}
    h.trained(domains(), h.mlp(), AdaptCL, variant="paper", **options)
    assert start.penalties == pytest.approx([weight * (32 + 32 + 5)] * 2, rel=1e-4)
    assert start.largest_free[0] > 0
    assert start.largest_free[1] == 0


def shares(model, count):
    """For each layer, the share of it that each domain owns."""
    return {
        name: [(owners == i).float().mean().item() for i in range(count)]
        for name, owners in model.ownership().items()
    }


@pytest.mark.parametrize("optimizer", [h.sgd, h.adam])
def test_by_default_every_domain_is_learned_in_its_share_of_each_layer(optimizer):
    benchmark = domains(3)
    strategy = h.make(AdaptCL, h.cnn(), optimizer, train_epochs=6)
    for index, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        assert h.accuracy(strategy.model.eval(), benchmark, index) > 0.9
    for owned in shares(strategy.model, 3).values():
        assert owned == pytest.approx([1 / 3, 1 / 6, 1 / 10], abs=0.005)


@pytest.mark.parametrize("optimizer", [h.sgd, h.adam])
def test_small_additions_change_the_first_domain_less(optimizer, monkeypatch):
    def change():
        benchmark = domains()
        strategy, outputs = h.make(AdaptCL, h.mlp(), optimizer, train_epochs=6), []
        for experience in benchmark.train_stream:
            strategy.train(experience)
            outputs.append(h.logits(strategy.model.eval(), benchmark, 0)[:, :3])
        return (outputs[1] - outputs[0]).norm()

    held_small = change()
    monkeypatch.setattr(SmallAdditions, "penalty", lambda self: None)
    assert held_small < 0.7 * change()


def test_the_data_decide_which_rows_give_way(monkeypatch):
    def kept():
        model = h.trained(domains(1), h.mlp(), AdaptCL).model
        sizes = model.export(0)[1].weight.abs()
        return sizes.masked_fill(sizes == 0, math.inf).amin(1)[sizes.any(1)]

    learned = kept()
    monkeypatch.setattr(SmallAdditions, "lr_factor", 0)
    assert learned.std() > 3 * kept().std()  # One threshold cuts all rows alike.


def test_a_number_for_alpha_asks_for_the_papers_loss():
    given, named = (
        h.trained(domains(), h.mlp(), AdaptCL, alpha=1e-2, **options).model
        for options in ({}, {"variant": "paper"})
    )
    assert h.same_logits(given.eval(), named.eval(), domains())


@pytest.mark.parametrize(
    ("saved", "built"), [("auto", "paper"), ("paper", "auto"), ("auto", "auto")]
)
def test_a_restored_run_goes_on_with_its_variant(saved, built, tmp_path):
    benchmark = domains()
    first = h.make(AdaptCL, h.mlp(), variant=saved)
    first.train(benchmark.train_stream[0])
    first.save(tmp_path / "run")
    first.train(benchmark.train_stream[1])
    second = h.make(AdaptCL, h.mlp(), variant=built)
    second.restore(tmp_path / "run")
    second.train(benchmark.train_stream[1])
    assert h.same_logits(first.model.eval(), second.model.eval(), benchmark)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_run_goes_on_with_the_papers_variant(version):
    strategy = h.make(AdaptCL, samples.network())
    strategy.restore(Path(samples.__file__).parent / version / "AdaptCL.safetensors")
    assert not strategy._isolation.allocation.scheduled


def test_a_higher_alpha_prunes_more():
    runs = [h.trained(domains(1), h.mlp(), AdaptCL, alpha=a) for a in (0, 1e-3, 1e-1)]
    used = [run.model.usage().used_fraction for run in runs]
    assert used[0] > used[1] > used[2] > 0


def test_the_released_thresholds_rise_at_a_pace_that_the_data_cannot_change():
    lr, alpha, steps = 0.03, 0.02, 9
    strategy = h.trained(
        domains(1),
        h.mlp(),
        AdaptCL,
        variant="released",
        alpha=alpha,
        optimizer=lambda net: torch.optim.SGD(net.parameters(), lr),
        train_epochs=3,
        train_mb_size=32,
    )
    weight = strategy.model.export(0)[1].weight.abs()
    assert weight[weight > 0].min().item() == pytest.approx(steps * lr * alpha, 0.02)


def test_a_weight_that_the_released_procedure_zeroed_can_return():
    benchmark = domains()
    model = h.trained(benchmark, h.mlp(), AdaptCL, variant="released", alpha=5e-3).model
    assert model.usage().tasks[1].owned > 0  # Each of them started at 0, and masked.
    assert h.accuracy(model, benchmark, 1) > 0.9


def test_unknown_choices_are_refused():
    with pytest.raises(IsolationError, match='give "auto", "paper" or "released"'):
        h.make(AdaptCL, h.mlp(), variant="code")
    with pytest.raises(IsolationError, match='give "max" or "average"'):
        LeNet5(pooling="mean")


def test_recurrent_layers_have_thresholds():
    benchmark = h.toy([(0, 1, 2)], shape=(5, 6))
    lax, model = (
        h.trained(benchmark, Recurrent(torch.nn.LSTM), AdaptCL, alpha=alpha).model
        for alpha in (0, 1e-2)
    )
    for name in "rnn.weight_ih_l0", "rnn.weight_hh_l0":
        assert 0 < model.keep_ratios()[name] < lax.keep_ratios()[name] - 0.03
    assert h.accuracy(model, benchmark, 0) > 0.9


@pytest.mark.parametrize("by_batch", [False, True])
def test_only_batch_statistics_make_a_prediction_depend_on_its_batch(by_batch):
    model = h.trained(domains(), method=AdaptCL, batch_statistics=by_batch).model.eval()
    x = torch.randn(8, *h.IMAGE)
    assert torch.allclose(model(x)[:4], model(x[:4]), atol=1e-4) != by_batch
    assert not model.routes
    with pytest.raises(IsolationError, match="RoutedAdaptCL"):
        model.forget(0)


def test_a_shared_head_that_is_too_narrow_is_refused():
    with pytest.raises(IsolationError, match="class 7, but this head has 5 outputs"):
        h.trained(h.toy([(0, 7)]), method=AdaptCL)


def test_packnet_star_uses_all_weights_with_a_head_for_each_task():
    benchmark = h.toy()
    options = {"expected_tasks": 3, "shared_head": False}
    model = h.trained(benchmark, method=PackNetStar, **options).model
    first, last = model.export(0), model.export(2)
    owners = model.ownership()["5.weight"]
    assert owners.unique().tolist() == [0, 1, 2]  # Nothing is left free.
    assert all(first[5].weight[owners == task].any() for task in range(3))
    assert torch.equal(first[5].weight, last[5].weight)
    assert torch.equal(first[1].running_mean, last[1].running_mean)
    assert (first[8].out_features, last[8].out_features) == (3, 4)
    assert h.accuracy(model, benchmark, 2) > 0.9


@pytest.mark.parametrize(
    ("method", "options"),
    [(AdaptCL, {}), (AdaptCL, {"alpha": 1e-2}), (PackNetStar, {"expected_tasks": 3})],
)
def test_under_frozen_norms_a_domain_starts_from_the_last_function(method, options):
    stream, x = domains().train_stream, torch.randn(8, *h.IMAGE)
    strategy = h.make(method, h.cnn(), **options)
    strategy.train(stream[0])
    before = strategy.model.eval()(x)
    strategy.optimizer.param_groups[0]["lr"] = 0
    strategy.train(stream[1])
    assert strategy.model.usage().tasks[1].owned > 0
    assert torch.equal(strategy.model.eval()(x), before)


@pytest.mark.parametrize("optimizer", [h.adam, h.sgd])
@pytest.mark.parametrize("count", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_routed_adaptcl_leaves_later_domains_room(count, optimizer):
    benchmark = domains(count)
    strategy = h.make(RoutedAdaptCL, h.cnn(), optimizer, train_epochs=6)
    h.check_no_forgetting(strategy, benchmark)
    usage = strategy.model.usage()
    assert usage.used_fraction < 1 - 0.5 * math.pow(0.7, count)
    assert all(task.owned > 0 for task in usage.tasks)


def test_routed_adaptcl_divides_its_share_as_the_roots_of_the_layers_sizes():
    model = h.trained(domains(), h.mlp(), RoutedAdaptCL).model
    large, small = (
        torch.tensor([(owners == i).sum() for i in range(2)])
        for owners in model.ownership().values()
    )
    assert (large + small).tolist() == pytest.approx([7168 / 3, 7168 / 6], abs=2)
    assert small[0] == 682  # Its root would give it more than two shares of 1,024.
    assert small[1] == 171  # The same of the 342 that are left.


def test_with_a_head_for_each_task_the_default_is_the_papers_variant():
    benchmark = h.two_tasks(count=32)
    default, paper = (
        h.trained(benchmark, h.mlp(), AdaptCL, shared_head=False, **options).model
        for options in ({}, {"variant": "paper"})
    )
    assert h.same_logits(default, paper, benchmark)
