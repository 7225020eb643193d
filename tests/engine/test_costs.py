"""What keeps a step and a long stream cheap, checked without a clock."""

import copy
import gc
from functools import partial

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch.utils._python_dispatch import TorchDispatchMode

from avalanche_isolation import GRAPA, AdaptCL, GRAPAPlus
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.subnets.store import cache
from avalanche_isolation.training import IsolatedPackNet
from tests import helpers as h

_WAITS = {"_local_scalar_dense", "nonzero", "_unique2", "equal", "masked_select"}


def digits():
    return named_benchmark("digits", image_size=8, train_limit=320, test_limit=50)


class Waits(TorchDispatchMode):
    """Notes the operations for whose results a GPU would have to be awaited."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in _WAITS:
            self.seen.append(func)
        return func(*args, **kwargs or {})


class WatchSteps(SupervisedPlugin):
    def __init__(self):
        self.waits = []

    def before_training_iteration(self, strategy, **kwargs):
        self.mode = Waits().__enter__()

    def after_training_iteration(self, strategy, **kwargs):
        self.mode.__exit__(None, None, None)
        self.waits.append(bool(self.mode.seen))


@pytest.mark.parametrize("method", [h.quick, partial(AdaptCL, shared_head=False)])
def test_only_every_sixteenth_step_reads_a_value(method):
    watch = WatchSteps()
    options = {"optimizer": h.sgd, "train_epochs": 1, "evaluator": None}
    strategy = h.make(method, h.mlp(), plugins=[watch], **options)
    strategy.train(digits().train_stream[:2])
    assert [step for step, waits in enumerate(watch.waits) if waits] == [0, 16, 20, 36]


class Relabel(SupervisedPlugin):
    """Gives half of each batch to task 0."""

    def __init__(self, in_place):
        self.in_place, self.agrees = in_place, []

    def before_training_iteration(self, strategy, **kwargs):
        if not self.in_place:
            strategy.mbatch[-1] = strategy.mbatch[-1].clone()
        strategy.mbatch[-1][:8] = 0

    def after_forward(self, strategy, **kwargs):
        if strategy.clock.train_exp_counter:
            expected = strategy.model(strategy.mb_x[:8], 0)
            self.agrees.append(torch.allclose(strategy.mb_output[:8], expected))


@pytest.mark.parametrize("in_place", [True, False])
def test_labels_that_a_plugin_changes_are_read(in_place):
    plugin = Relabel(in_place)
    strategy = h.make(h.quick, h.mlp(), plugins=[plugin], train_epochs=1)
    strategy.train(digits().train_stream[:2])
    assert plugin.agrees == [True] * 20


class Rehearse(SupervisedPlugin):
    """Loads the first task's rows in place of a later one's."""

    def __init__(self, dataset):
        self.dataset, self.losses = dataset, []

    def before_training_epoch(self, strategy, **kwargs):
        if strategy.clock.train_exp_counter:
            strategy.adapted_dataset = self.dataset
            strategy.make_train_dataloader()

    def after_training_iteration(self, strategy, **kwargs):
        self.losses.append(strategy.loss.item())


def test_another_tasks_rows_in_our_loader_train_nothing():
    stream = digits().train_stream
    plugin = Rehearse(stream[0].dataset)
    h.make(h.quick, h.mlp(), plugins=[plugin], train_epochs=1).train(stream[:2])
    assert min(plugin.losses[:20]) > 0 and plugin.losses[20:] == [0] * 20


def test_a_strategy_that_has_trained_on_sliced_batches_can_be_copied():
    benchmark = digits()
    strategy = h.make(h.quick, h.mlp(), train_epochs=2, evaluator=None)
    strategy.train(benchmark.train_stream[0])
    twin = copy.deepcopy(strategy)
    for each in strategy, twin:
        torch.manual_seed(0)
        each.train(benchmark.train_stream[1])
    assert h.same_logits(strategy.model, twin.model, benchmark, [0, 1])


def tensor_bytes():
    gc.collect()
    tensors = (o for o in gc.get_objects() if issubclass(type(o), torch.Tensor))
    plain = (t for t in tensors if t.layout == torch.strided)
    storages = (t.untyped_storage() for t in plain)
    return sum({s._cdata: s.nbytes() for s in storages}.values())


@pytest.mark.slow
@pytest.mark.parametrize("method", [GRAPA, GRAPAPlus, IsolatedPackNet])
def test_beyond_the_cache_a_task_keeps_no_dense_copy(method, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 0)
    benchmark, net = h.toy([(0, 1)] * 12, count=32), h.mlp(width=256)
    dense = sum(p.numel() * p.element_size() for p in net.parameters())
    strategy, levels = h.make(method, net, router=False, train_epochs=2), []
    for part in benchmark.train_stream[:8], benchmark.train_stream[8:]:
        strategy.train(part)
        strategy.eval(benchmark.test_stream)
        levels.append(tensor_bytes())
    assert 0 < (levels[1] - levels[0]) / 4 < dense / 10


def test_tasks_beyond_the_cache_answer_the_same_and_are_not_built_again(monkeypatch):
    benchmark = h.toy(count=16)
    model = h.trained(benchmark, method=GRAPAPlus, train_epochs=1, router=False).model
    x, labels = torch.randn(9, *h.IMAGE), torch.arange(9) % 3
    expected, built = model(x, labels), []
    monkeypatch.setattr(cache, "CACHE_BYTES", 0)
    build = cache.build_copy
    monkeypatch.setattr(
        cache, "build_copy", lambda *a, **k: built.append(1) or build(*a, **k)
    )
    model = copy.deepcopy(model)
    with torch.inference_mode():
        assert all(torch.equal(model(x, labels), expected) for _ in range(3))
    assert len(built) == 3
    model(x.requires_grad_(), labels)[
        :, 0
    ].sum().backward()  # No weight was overwritten.
    assert x.grad.flatten(1).any(1).all()
