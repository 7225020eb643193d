"""Heads as people write them."""

import copy
import io

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.cosine_layer import CosineLinear
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from avalanche_isolation import AdaptCL, IsolatedModel, IsolationError
from tests import helpers as h


class Scaled(nn.Linear):
    """A cosine classifier that has no use for a bias."""

    def __init__(self):
        super().__init__(32, 5, bias=False)
        self.scale = nn.Parameter(torch.tensor([8.0]))

    def forward(self, x):
        return self.scale * F.linear(F.normalize(x), F.normalize(self.weight))


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(32, 5) / 6)

    def forward(self, x):
        return x @ self.prototypes


class Cooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.temperature = nn.Linear(32, 5), nn.Parameter(torch.tensor(4.0))

    def forward(self, x):
        return self.out(x) / self.temperature


class PerClassGain(Cooled):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(5))


class SideBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.temperature = nn.Linear(32, 5), nn.Linear(32, 1)

    def forward(self, x):
        return self.out(x) * (0.5 + self.temperature(x).sigmoid())


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 5), nn.Linear(32, 5)

    def forward(self, x):
        return (self.first(x) + self.second(x)) / 2


class ReadsTheWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(32, 5, bias=False)

    def forward(self, x):
        return 8 * F.normalize(x) @ F.normalize(self.out.weight).T


class Pooled(nn.Module):
    """Its width is a constant of ``forward``, so it cannot change."""

    def __init__(self, width=5):
        super().__init__()
        self.out, self.width = nn.Linear(32, 2 * width), width

    def forward(self, x):
        return self.out(x).view(len(x), self.width, 2).amax(2)


GROWING = {
    "scale": Scaled,
    "CosineLinear": lambda: CosineLinear(32, 5),
    "never called": ReadsTheWeight,
    "transposed": Transposed,
    "temperature": Cooled,
    "gain for each class": PerClassGain,
    "side branch": SideBranch,
    "two": Two,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(32, 5)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(32, 5)),
    "norm after it": lambda: nn.Sequential(nn.Linear(32, 5), nn.BatchNorm1d(5)),
    "log softmax": lambda: nn.Sequential(Scaled(), nn.LogSoftmax(1)),
}


def with_head(build):
    net = h.mlp()
    net[5] = build()
    return net


@pytest.mark.parametrize("name", GROWING)
def test_a_head_grows_shrinks_and_silences_absent_classes(name, tmp_path):
    benchmark = h.toy([(0, 1, 2), (1, 6)], count=64)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    strategy = h.make(
        h.quick, with_head(GROWING[name]), criterion=criterion, router=False
    )
    h.check_no_forgetting(strategy, benchmark)
    model, (x, y) = strategy.model, h.tensors(benchmark.test_stream[1])
    logits = h.logits(model, benchmark, 1)
    assert (h.logits(model, benchmark, 0).shape[1], logits.shape[1]) == (3, 7)
    assert (logits[:, [0, 2, 3, 4, 5]] == -1e4).all()
    assert strategy._criterion(logits, y) < 0.7
    assert list(model.ownership())[:2] == ["1.weight", "3.weight"]
    assert len(model.ownership()) == 2 + (name == "side branch")
    model.save(tmp_path / "model")
    loaded = IsolatedModel.load(tmp_path / "model", with_head(GROWING[name]))
    assert h.same_logits(loaded, model, benchmark)
    assert torch.equal(copy.deepcopy(model.export(1))(x), logits)


def test_an_export_that_silences_by_a_hook_pickles_and_passes_torch_export():
    benchmark = h.toy([(1, 3)], count=32)
    model = h.trained(benchmark, with_head(Cooled), router=False).model
    x, file = h.tensors(benchmark.test_stream[0])[0], io.BytesIO()
    torch.save(model.export(0), file)
    assert b"avalanche_isolation" not in file.getvalue()
    exported = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    program = torch.export.export(exported, (x,), strict=False)
    assert torch.equal(program.module()(x), model(x, 0))


def test_a_scale_keeps_its_value_when_the_head_is_resized():
    class Look(SupervisedPlugin):
        def before_forward(self, strategy, **kwargs):
            if strategy.clock.train_exp_iterations == 0:
                seen.append(net[5].scale.tolist())

    net, seen = with_head(Scaled), []
    h.trained(h.two_tasks(count=16), net, plugins=[Look()], router=False)
    assert seen == [[8.0], [8.0]]


def test_a_hidden_layer_as_wide_as_the_output_is_not_the_head():
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.Tanh(), nn.Linear(5, 5))
    model = h.trained(h.two_tasks(count=16), net, router=False).model
    assert (model.export(1)[1].out_features, model.export(1)[3].out_features) == (5, 2)


@pytest.mark.parametrize(
    ("bad", "good", "message"),
    [
        ({"head": "3"}, {}, "3: the model's output does not follow.* leave head out"),
        ({"head": "5.first"}, {"head": ["5.first", "5.second"]}, "all of it"),
        ({"head": "5.frist"}, {"head": "5"}, "names no layer.* write '5.first'"),
    ],
)
def test_the_remedy_for_a_wrong_head_works(bad, good, message):
    benchmark = h.toy([(0, 6)], count=32)
    with pytest.raises(IsolationError, match=message):
        h.trained(benchmark, with_head(Two), **bad)
    h.check_no_forgetting(h.make(h.quick, with_head(Two), **good), benchmark)


def test_a_head_that_cannot_grow_needs_an_output_for_every_class():
    benchmark = h.toy([(0, 1), (2, 6)], count=32)
    with pytest.raises(IsolationError, match="build it with an output for every class"):
        h.trained(benchmark, with_head(Pooled), router=False)
    net = with_head(lambda: Pooled(7))
    h.check_no_forgetting(h.make(h.quick, net, router=False), benchmark)


def test_a_shared_head_may_be_any_module():
    benchmark = h.toy([(0, 2)], count=48)
    model = h.trained(benchmark, with_head(Transposed), AdaptCL).model
    assert "5.prototypes" in model.ownership()
    assert h.accuracy(model, benchmark, 0) == 1
