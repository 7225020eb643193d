"""ResNet-18 with the stem that He et al. gave it for ImageNet, for 32x32 images."""

from __future__ import annotations

from torch import nn

from avalanche_isolation.models import ResNet18


def resnet18(width: int, *, num_classes: int, in_channels: int) -> nn.Module:
    """Give the package's ResNet-18 a 7x7 stem of stride 2, and max pooling.

    Its blocks then see a sixteenth of the pixels, and the last stage makes one pixel of
    four. There the kernels lose the taps that would meet only padding, so that no
    method counts them as capacity.
    """
    network = ResNet18(width, num_classes=num_classes, in_channels=in_channels)
    network.conv = nn.Conv2d(in_channels, width, 7, stride=2, padding=3, bias=False)
    network.blocks.insert(0, nn.MaxPool2d(3, stride=2, padding=1))
    first, second = network.blocks[-2:]
    first.conv1 = nn.Conv2d(4 * width, 8 * width, 2, bias=False)
    first.conv2, second.conv1, second.conv2 = (
        nn.Conv2d(8 * width, 8 * width, 1, bias=False) for _ in range(3)
    )
    return network
