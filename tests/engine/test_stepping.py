"""Precision, gradient accumulation and the memory format."""

from functools import partial

import pytest
import torch

from avalanche_isolation import GRAPA, AdaptCL, GRAPAPlus, IsolationError, RoutedAdaptCL
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.training import LinearDecayPlugin
from avalanche_isolation.training.baselines import FineTuning
from tests import helpers as h


@pytest.mark.parametrize("method", [GRAPA, AdaptCL])
def test_bf16_trains_under_autocast(method):
    net, types = h.cnn(), set()
    net[5].register_forward_hook(lambda layer, _, out: types.add(out.dtype))
    benchmark = h.toy([(0, 1)])
    model = h.trained(benchmark, net, method, precision="bf16").model
    assert torch.bfloat16 in types
    assert h.logits(model, benchmark, 0).dtype == torch.float32
    assert h.accuracy(model, benchmark, 0) == 1


@pytest.mark.parametrize(
    ("method", "reduction"),
    [(GRAPA, "mean"), (RoutedAdaptCL, "mean"), (FineTuning, "mean"), (GRAPA, "sum")],
)
def test_accumulated_batches_train_as_one_large_batch(method, reduction):
    # 90 samples end each epoch with a short step, whose last batch is short too.
    benchmark = named_benchmark("digits", image_size=8, train_limit=90)
    x = h.tensors(benchmark.test_stream[1])[0]

    def logits(**options):
        options |= {
            "optimizer": partial(h.sgd, lr=3e-2 if reduction == "mean" else 1e-3),
            "criterion": torch.nn.CrossEntropyLoss(reduction=reduction),
            "plugins": [LinearDecayPlugin()],
        }
        strategy = h.make(method, h.mlp(), **options)
        strategy.train(benchmark.train_stream[:2])
        return strategy.model(x, 1)

    large = logits(train_mb_size=64)
    parts = logits(train_mb_size=16, accumulate=4)
    torch.testing.assert_close(parts, large, atol=1e-4, rtol=0)
    assert not torch.allclose(logits(train_mb_size=16), large, atol=1e-2)


@pytest.mark.parametrize("method", [GRAPA, GRAPAPlus])
def test_every_training_pass_is_small_and_channels_last(method):
    net, passes = h.cnn(), set()

    def note(layer, inputs):
        if torch.is_grad_enabled() and len(inputs[0]) > 4:  # The checks take four.
            last = inputs[0].is_contiguous(memory_format=torch.channels_last)
            passes.add((len(inputs[0]) <= 8, last))

    net[0].register_forward_pre_hook(note)
    options = {"train_mb_size": 8, "accumulate": 2, "channels_last": True}
    h.check_no_forgetting(h.make(method, net, **options), h.two_tasks())
    assert passes == {(True, True)}


def test_bad_step_options_are_refused_together():
    with pytest.raises(IsolationError, match=r"(?s)accumulate.*precision"):
        h.make(GRAPA, h.mlp(), accumulate=0, precision="fp8")
