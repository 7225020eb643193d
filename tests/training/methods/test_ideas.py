"""For each method, what only its defining idea can do."""

from functools import partial

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_isolation import GRAPAPlus, RoutedAdaptCL
from avalanche_isolation.allocation import FixedRate, GradualPruning
from avalanche_isolation.reuse import LearnedReuse
from avalanche_isolation.training import H2, WSN, LoRA, Partition, Piggyback, SupSup
from avalanche_isolation.training.methods.growbrain import GeneratedGates
from tests import helpers as h


def conflicting():
    """Two tasks that read different inputs. The second's are noise to the first."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 256, 8, generator=generator)
    pairs = [(x[i], (x[i, :, i] > 0).long()) for i in range(2)]
    return h.benchmark_of(pairs, pairs, [0, 1])


def bottleneck():
    """One hidden number, so that no head can undo what the first layer mixes."""
    torch.manual_seed(0)
    layer = nn.Linear(8, 1)
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([0.3, -0.3] * 4))
    return nn.Sequential(layer, nn.Linear(1, 2))


def second_task(method, **options):
    options = {"router": False, "train_epochs": 8, "train_mb_size": 32} | options
    optimizer = partial(h.adam, lr=3e-2)
    benchmark, strategy = (
        conflicting(),
        h.make(method, bottleneck(), optimizer, **options),
    )
    strategy.train(benchmark.train_stream)
    return h.accuracy(strategy.model, benchmark, 1)


@pytest.mark.parametrize(
    "method",
    [
        partial(SupSup, rate=0.875),
        partial(Piggyback, mask_lr=1e-3),
        partial(LoRA, rank=1),
    ],
)
def test_a_change_to_frozen_weights_finds_the_input_that_matters(method):
    assert second_task(method) > 0.68  # The base alone gives 0.62.


def frozen_first_task(reuse):
    """The first task owns every weight, and its learning rate of 0 leaves them be."""
    benchmark = conflicting()
    options = {"router": False, "train_epochs": 16, "train_mb_size": 32}
    first = h.make(
        h.quick, bottleneck(), partial(h.sgd, lr=0), allocation=FixedRate(0), **options
    )
    first.train(benchmark.train_stream[0])
    policies = {"reuse": reuse, "allocation": GradualPruning()}
    h.make(h.quick, first.model, **policies, **options).train(benchmark.train_stream[1])
    return h.accuracy(first.model, benchmark, 1)


@pytest.mark.filterwarnings("ignore:.*(chance|reuse alone)")
@pytest.mark.parametrize("reuse", [LearnedReuse, GeneratedGates])
def test_learned_gates_hide_the_frozen_weights_that_harm(reuse):
    assert frozen_first_task(reuse()) > 0.8


@pytest.mark.parametrize("method", [GRAPAPlus, RoutedAdaptCL, H2, WSN])
def test_reuse_is_chosen_weight_by_weight(method):
    usage = h.trained(h.two_tasks(), h.mlp(), method, router=False).model.usage()
    assert 0.05 < usage.tasks[1].reused / usage.tasks[0].owned < 0.99


@pytest.mark.parametrize(("method", "share"), [(GRAPAPlus, 0.5), (RoutedAdaptCL, 1)])
def test_what_a_task_reuses_at_first(method, share, monkeypatch):
    monkeypatch.setattr("avalanche_isolation.reuse.learned._SPEED", 0)
    options = {"router": False, "train_epochs": 10}  # So that no task is short.
    usage = h.trained(h.two_tasks(), h.mlp(), method, **options).model.usage()
    reused = usage.tasks[1].reused / usage.tasks[0].owned
    assert reused == pytest.approx(share, abs=0.05)


def test_a_partition_shares_no_weight():
    model = h.trained(h.two_tasks(), h.mlp(), Partition, router=False).model
    seen = [model.export(task)[1].weight != 0 for task in range(2)]
    assert not (seen[0] & seen[1]).any()
    shares = [task.owned / (224 * 32) for task in model.usage().tasks]
    assert shares == pytest.approx([0.3, 0.21], abs=0.01)


def test_h2_keeps_the_frozen_weights_that_carry_information():
    pairs = [h.draw(i, (0, 1, 2), 96, shape=(16,), noise=1.5) for i in range(2)]
    pairs[1][0][:, 8:] = 0  # Weights on these inputs have no Fisher information.
    model = h.trained(
        h.benchmark_of(pairs, pairs, [0, 1]), h.mlp(16), H2, router=False
    ).model
    frozen, seen = model.ownership()["1.weight"] == 0, model.export(1)[1].weight != 0
    assert not seen[:, 8:][frozen[:, 8:]].any()
    assert seen[:, :8][frozen[:, :8]].float().mean() > 0.3


def test_wsn_learns_its_scores():
    benchmark, seen = conflicting(), []
    for lr in 0, 3e-2:
        options = {"optimizer": partial(h.adam, lr=lr), "router": False, "rate": 0.75}
        strategy = h.make(WSN, h.mlp(8), **options)
        strategy.train(benchmark.train_stream[0])
        seen.append(strategy.model.export(0)[1].weight != 0)
    assert seen[0].sum() == seen[1].sum() == 64
    assert (seen[0] != seen[1]).float().mean() > 0.05


@pytest.mark.parametrize("noise", [0.1, 12])
@pytest.mark.parametrize(("expected", "share"), [(None, 0.4), (4, 0.25)])
def test_gradual_pruning_shares_equally_with_the_tasks_to_come(noise, expected, share):
    benchmark = h.toy([range(4)], count=320, noise=noise)
    options = {"router": False, "expected_tasks": expected}
    usage = h.trained(benchmark, h.mlp(), GRAPAPlus, **options).model.usage()
    assert usage.used_fraction == pytest.approx(share, abs=0.01)


def test_supsup_and_piggyback_store_one_bit_for_each_weight():
    for method in SupSup, Piggyback:
        net = h.mlp()
        initial = net[1].weight.detach().clone()
        model = h.trained(h.toy([(0, 1)], count=32), net, method, router=False).model
        masks = model.usage().tasks[0].private - 64 - 2 * 33  # Less biases and head.
        assert 0 < masks <= (192 + 32) * 32 // 8 + 2 * 32  # With two coding tables.
        weight = model.export(0)[1].weight
        assert torch.equal(weight.sign(), initial.sign() * (weight != 0))


@pytest.mark.filterwarnings("ignore:.*chance")
def test_a_short_task_starts_from_the_previous_mask_and_flips_few_bits():
    options = {"router": False, "train_epochs": 2, "train_mb_size": 16}
    usage = h.trained(
        h.two_tasks(count=80), h.mlp(), GRAPAPlus, **options
    ).model.usage()
    assert 0.8 < usage.tasks[1].reused / usage.tasks[0].owned < 1


@pytest.mark.filterwarnings("ignore:.*chance")
@pytest.mark.parametrize(("steps", "gain"), [(29, 2), (30, 1)])
def test_the_free_weights_of_a_short_task_move_twice_as_far(steps, gain):
    class OnlyOneStep(SupervisedPlugin):
        def after_update(self, strategy, **kwargs):
            strategy.optimizer.param_groups[0]["lr"] = 0

    net = h.mlp()
    initial = net[1].weight.detach().clone()
    options = {"router": False, "train_epochs": steps, "train_mb_size": 32}
    options |= {"optimizer": partial(h.adam, lr=1e-3), "plugins": [OnlyOneStep()]}
    model = h.trained(h.toy([(0, 1)], count=32), net, GRAPAPlus, **options).model
    weight = model.export(0)[1].weight.detach()
    moved = (weight - initial)[weight != 0].abs()  # Adam's first step is its rate.
    assert float(moved.median()) == pytest.approx(gain * 1e-3, rel=0.01)


@pytest.mark.parametrize(("epochs", "fixed"), [(29, 0), (30, 3)])
def test_a_short_task_fixes_its_masks_only_at_the_end(epochs, fixed):
    class Epochs(SupervisedPlugin):
        without_gates = 0

        def after_training_epoch(self, strategy, **kwargs):
            self.without_gates += not strategy.model.engine.active.gates

    counter, options = Epochs(), {"train_epochs": epochs, "train_mb_size": 32}
    benchmark = h.toy([(0, 1)], count=32)
    h.trained(benchmark, h.mlp(), GRAPAPlus, router=False, plugins=[counter], **options)
    assert counter.without_gates == fixed
