"""Unedited networks of many kinds, each with the shape of its input."""

from functools import partial

import timm
import torch
from avalanche import models as avalanche_models
from torch import nn
from torch.nn.utils import parametrizations
from torchvision import models
from torchvision.models.convnext import CNBlockConfig

from tests import helpers as h


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = kind(6, 24, batch_first=True, bidirectional=True)
        self.out = nn.Linear(48, 3)

    def forward(self, x):
        return self.out(self.rnn(x)[0].mean(1))


class TiedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 32)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.positions = nn.Parameter(torch.zeros(6, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 32, 0.1, batch_first=True)
        self.decoder = nn.Linear(32, 40, bias=False)
        self.decoder.weight = self.embedding.weight

    def forward(self, x):
        return self.decoder(self.layer(self.embedding(x) + self.positions).mean(1))


class Odd(nn.Module):
    """The head comes first and has no bias, one layer has two names, some are bare."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(32, 9, bias=False)
        self.bare = nn.Parameter(torch.randn(192, 32) / 14)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.once = self.twice = nn.Linear(32, 32)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
        x = x.flatten(1) @ self.bare + self.calls * 1e-3
        x = x + self.twice(self.once(x).relu())
        return (self.out(x) * self.gain).log_softmax(1)


def weight_normed(apply):
    net = h.mlp()
    apply(net[1]), apply(net[3])
    return net


def vit():
    net = models.VisionTransformer(8, 4, 1, 2, 32, 32, num_classes=4)
    nn.init.normal_(net.heads.head.weight, std=0.1)
    return net


def mobilenet():
    net = models.mobilenet_v3_small(width_mult=0.25, dropout=0.0)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.3  # Its own takes hundreds of steps to settle.
    return net


SEQUENCE, LARGE = (5, 6), (3, 32, 32)
LIGHT = {
    "lstm": (partial(Recurrent, nn.LSTM), SEQUENCE),
    "gru": (partial(Recurrent, nn.GRU), SEQUENCE),
    "tied transformer": (TiedTransformer, "tokens"),
    "odd": (Odd, h.IMAGE),
    "group norm": (partial(h.cnn, partial(nn.GroupNorm, 3)), h.IMAGE),
    "layer norm": (partial(h.cnn, lambda c: nn.LayerNorm([c, 4, 4])), h.IMAGE),
    "instance norm": (
        partial(
            h.cnn, partial(nn.InstanceNorm2d, affine=True, track_running_stats=True)
        ),
        h.IMAGE,
    ),
    "weight norm": (partial(weight_normed, parametrizations.weight_norm), h.IMAGE),
    "old weight norm": (partial(weight_normed, nn.utils.weight_norm), h.IMAGE),
    "SimpleMLP": (partial(avalanche_models.SimpleMLP, 2, 192, 64), h.IMAGE),
    "MTSimpleMLP": (partial(avalanche_models.MTSimpleMLP, 192, 64), h.IMAGE),
    "as_multitask": (
        lambda: avalanche_models.as_multitask(
            avalanche_models.SimpleMLP(2, 192, 64), "classifier"
        ),
        h.IMAGE,
    ),
}
HEAVY = {
    "ResNet": (partial(models.ResNet, models.resnet.BasicBlock, [1] * 4), h.IMAGE),
    "MobileNetV3": (mobilenet, h.IMAGE),
    "ConvNeXt": (
        partial(
            models.ConvNeXt, [CNBlockConfig(16, 32, 1), CNBlockConfig(32, None, 1)], 0.1
        ),
        h.IMAGE,
    ),
    "ViT": (vit, h.IMAGE),
    "timm": (partial(timm.create_model, "test_resnet"), h.IMAGE),
    "SimpleCNN": (avalanche_models.SimpleCNN, (3, 16, 16)),
    "MTSimpleCNN": (avalanche_models.MTSimpleCNN, (3, 16, 16)),
    "SlimResNet18": (partial(avalanche_models.SlimResNet18, 10, nf=4), LARGE),
}
