"""Mixed precision: ours, under the user's autocast, and with the user's scaler."""

from functools import partial

import pytest
import torch
from avalanche.core import SupervisedPlugin

from avalanche_isolation import GRAPA, AdaptCL, GRAPAPlus
from avalanche_isolation.training import GrowBrain
from avalanche_isolation.training.baselines import FineTuning
from tests import helpers as h


class Gradients(SupervisedPlugin):
    def __init__(self):
        self.norms = []

    def after_backward(self, strategy, **kwargs):
        gradients = [p.grad for p in strategy.model.parameters() if p.grad is not None]
        self.norms.append(float(sum(g.norm() for g in gradients)))


@pytest.mark.parametrize(
    "method", [partial(GRAPA, min_retention=0.9), GRAPAPlus, FineTuning]
)
def test_fp16_trains_and_plugins_see_unscaled_gradients(method):
    norms, types, benchmark = {}, set(), h.two_tasks(count=48)
    for precision in "fp32", "fp16":
        net, watch = h.mlp(), Gradients()
        net[3].register_forward_hook(lambda layer, _, out: types.add(out.dtype))
        options = {"precision": precision, "plugins": [watch], "train_epochs": 5}
        model = h.trained(benchmark, net, method, **options).model.eval()
        assert h.accuracy(model, benchmark, 1) == 1
        norms[precision] = watch.norms[0]
    assert torch.float16 in types
    assert norms["fp16"] == pytest.approx(norms["fp32"], rel=0.02)


@pytest.mark.parametrize("method", [GRAPA, GrowBrain, FineTuning])
def test_training_inside_the_users_autocast_equals_bf16(method):
    benchmark, options = h.two_tasks(count=48), {"method": method, "train_epochs": 4}
    ours = h.trained(benchmark, h.mlp(), precision="bf16", **options).model
    with torch.autocast("cpu", torch.bfloat16):
        theirs = h.trained(benchmark, h.mlp(), **options).model
    assert h.accuracy(theirs.eval(), benchmark, 1) == 1
    sizes = [h.logits(model.eval(), benchmark, 1).std() for model in (ours, theirs)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.5)


def scaled(method, overflow_at=None):
    scaler = torch.amp.GradScaler("cpu")

    class Scaled(method):
        def backward(self):
            overflows = self.clock.train_iterations == overflow_at
            (scaler.scale(self.loss) * (float("inf") if overflows else 1)).backward()

        def optimizer_step(self):
            scaler.step(self.optimizer)
            scaler.update()

    return Scaled


@pytest.mark.parametrize(
    ("method", "optimizer"), [(AdaptCL, h.sgd), (GRAPAPlus, h.adam)]
)
def test_a_users_scaler_changes_nothing_and_an_overflow_little(method, optimizer):
    benchmark = h.two_tasks()
    plain, same, overflowed = (
        h.trained(benchmark, h.mlp(), each, optimizer=optimizer).model
        for each in (method, scaled(method), scaled(method, overflow_at=20))
    )
    torch.testing.assert_close(
        h.logits(same, benchmark, 1), h.logits(plain, benchmark, 1)
    )
    assert overflowed.usage().tasks[1].reused > 0.8 * plain.usage().tasks[1].reused
    assert overflowed.usage().used_fraction == pytest.approx(
        plain.usage().used_fraction, abs=0.1
    )
