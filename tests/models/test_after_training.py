"""Exporting and forgetting, and long or random histories."""

import copy
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from avalanche_isolation import GRAPA, GRAPAPlus, IsolatedModel, IsolationError
from avalanche_isolation.allocation import FixedRate
from avalanche_isolation.reuse import ReuseNone
from tests import helpers as h
from tests import zoo

ALONE = """
import sys, torch
sys.modules["avalanche"] = sys.modules["avalanche_isolation"] = None
for module, x, expected in torch.load(sys.argv[1], weights_only=False):
    assert torch.equal(module(x).argmax(1), expected.argmax(1))
    torch.testing.assert_close(module(x), expected)
"""


@pytest.mark.slow
def test_exports_run_without_this_package_and_pass_torch_export(tmp_path):
    benchmark = h.toy([(0, 1, 2), (1, 4)])
    model = h.trained(benchmark).model
    x = torch.cat([h.tensors(experience)[0] for experience in benchmark.test_stream])
    cases = [(model.export(1), x, model(x, 1)), (model.export(), x, model(x))]
    torch.save(cases, tmp_path / "cases")
    subprocess.run([sys.executable, "-c", ALONE, tmp_path / "cases"], check=True)
    for module, _, expected in cases:
        program = torch.export.export(module, (x,))
        torch.testing.assert_close(program.module()(x), expected)


@pytest.mark.parametrize("name", ["gru", "tied transformer", "SimpleMLP"])
def test_the_routing_export_serves_other_inputs(name):
    build, shape = zoo.LIGHT[name]
    benchmark = h.two_tasks(shape=(192,) if shape == h.IMAGE else shape)
    model = h.trained(benchmark, build(), train_epochs=2).model
    x = torch.cat([h.tensors(experience)[0] for experience in benchmark.test_stream])
    torch.testing.assert_close(model.export()(x), model(x))


def test_changing_an_export_or_the_training_module_changes_no_task():
    benchmark, net = h.two_tasks(), h.cnn()
    net[0].requires_grad_(False)
    model = h.trained(benchmark, net).model
    twin = copy.deepcopy(model)
    for module in model.export(0), net:
        for tensor in module.state_dict().values():
            tensor.zero_()
    assert h.same_logits(model, twin, benchmark)


def test_forgetting_frees_weights_for_the_next_task():
    benchmark = h.toy()
    strategy = h.make(
        h.quick, h.cnn(), reuse=ReuseNone(), allocation=FixedRate([0.5, 0])
    )
    strategy.train(benchmark.train_stream[:2])
    model, twin = strategy.model, copy.deepcopy(strategy.model)
    old = model.export(0)[5].weight

    planned = model.forget(0, dry_run=True)
    assert model.usage() == twin.usage()
    assert model.forget(0) == planned
    assert (planned.weights, planned.retained) == (twin.usage().tasks[0].owned, 0)
    assert model.usage().used_fraction == 0.5
    alone = h.make(h.quick, h.cnn())
    alone.train(benchmark.train_stream[1])
    assert model.usage().router_bytes == alone.model.usage().router_bytes
    for tensor in model.state_dict().values():
        assert tensor.shape != old.shape or not ((tensor == old) & (old != 0)).any()

    strategy.train(benchmark.train_stream[2])
    assert model.subnetworks == {1: 1, 2: 2}
    assert h.same_logits(model, twin, benchmark, [1])
    assert h.accuracy(model, benchmark, 2) > 0.9
    x = h.tensors(benchmark.test_stream[2])[0]
    assert (model.route(x) == 2).all()
    assert model.route_scores(x)[:, 0].isneginf().all()
    with pytest.raises(IsolationError, match=r"subnetwork 0: .* one of \[1, 2\]"):
        model.export(0)


def test_reused_weights_stay_until_their_last_user_goes():
    model = h.trained(h.two_tasks()).model
    first, second = (task.owned for task in model.usage().tasks)
    report = model.forget(0)
    assert (report.weights, report.retained, report.reused_by) == (0, first, {1: first})
    assert f"{first:,} weights stay, reused by subnetwork 1" in str(report)
    assert model.forget(1).weights == first + second
    assert model.usage().used_fraction == 0


ACTIONS = ["train", "train", "eval", "forget", "reload", "restore", "interrupt"]


@pytest.mark.slow
@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    method=st.sampled_from([GRAPAPlus, GRAPA]),
    steps=st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.integers(0, 5)), min_size=6, max_size=12
    ),
)
def test_random_histories_keep_the_promises(method, steps, tmp_path):
    benchmark, stop = h.toy([(0, 1), (0, 2, 3)] * 6, count=32), h.Interrupt()
    path, recorded, next_task = tmp_path / "file", {}, 0

    def build(net):
        return h.make(method, net, h.adamw, plugins=[stop])

    strategy = build(h.cnn())
    for action, number in steps:
        usage, state = strategy.model.usage(), torch.get_rng_state()
        if action == "train":
            strategy.train(benchmark.train_stream[next_task])
            recorded[next_task] = h.logits(strategy.model, benchmark, next_task)
            next_task += 1
        elif action == "forget" and recorded:
            index = list(recorded)[number % len(recorded)]
            strategy.model.forget(index)
            del recorded[index]
        else:
            if action == "eval":
                strategy.eval(benchmark.test_stream[: number + 1])
                assert torch.equal(torch.get_rng_state(), state)
            elif action == "interrupt":
                stop.step = number
                with pytest.raises(KeyboardInterrupt):
                    strategy.train(benchmark.train_stream[next_task])
            elif action == "reload":
                strategy.model.save(path)
                strategy = build(IsolatedModel.load(path, h.cnn()))
            elif action == "restore":
                strategy.save(path)
                strategy = build(h.cnn())
                strategy.restore(path)
            assert strategy.model.usage() == usage
        assert list(strategy.model.subnetworks) == list(recorded)
        for index, expected in recorded.items():
            assert torch.equal(h.logits(strategy.model, benchmark, index), expected)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(by reuse alone|cannot tell)")
def test_300_tasks_stay_exact_and_the_work_for_one_does_not_grow():
    benchmark = h.toy([(0, 1)] * 300, count=64, shape=(12,), noise=0.2)
    strategy = h.make(GRAPAPlus, h.mlp(12, 48), train_mb_size=32, train_epochs=5)
    recorded, work = [], {}
    for index, experience in enumerate(benchmark.train_stream):
        if index in (100, 299):
            with Operations() as operations:
                strategy.train(experience)
            work[index] = operations.count
        else:
            strategy.train(experience)
        recorded.append(h.logits(strategy.model, benchmark, index))
    for index, expected in enumerate(recorded):
        assert torch.equal(h.logits(strategy.model, benchmark, index), expected)
    assert sum(h.accuracy(strategy.model, benchmark, i) for i in range(280, 300)) > 18
    assert work[299] <= 1.05 * work[100]
