"""The papers' networks, and a U-Net. Each is a plain module that ends in ``head``."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation._errors import check_count, raise_any, refusal

Size = int | tuple[int, int]


def _check(
    least_size: int = 1, image_size: Size = 32, **counts: int
) -> tuple[int, int]:
    """Check a network's options, and return the height and width of its inputs."""
    height, width = image_size if isinstance(image_size, tuple) else (image_size,) * 2
    raise_any(
        check_count("image_size", height, least_size)
        or check_count("image_size", width, least_size),
        *(check_count(name, value) for name, value in counts.items()),
    )
    return height, width


def _channels_last(x: Tensor) -> Tensor:
    """Give ``x`` the layout in which a CPU pools and normalises fastest.

    ``contiguous`` would leave a one-channel batch as it is.
    """
    return x.clone(memory_format=torch.channels_last)


class LightCNN(nn.Module):
    """A small CNN: three blocks of convolution, BatchNorm and pooling.

    The blocks have w, 2w and 4w channels, and a hidden layer of 8w units follows.

    :param width: The number of channels w of the first block.
    """

    def __init__(
        self,
        width: int = 32,
        *,
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: Size = 32,
    ):
        super().__init__()
        rows, columns = _check(
            8, image_size, width=width, num_classes=num_classes, in_channels=in_channels
        )
        self.conv1 = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, 2 * width, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(2 * width)
        self.conv3 = nn.Conv2d(2 * width, 4 * width, 3, padding=1, bias=False)
        self.norm3 = nn.BatchNorm2d(4 * width)
        self.hidden = nn.Linear(4 * width * (rows // 8) * (columns // 8), 8 * width)
        self.head = nn.Linear(8 * width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling commutes with ReLU, and going first leaves it a quarter of the work.
        x = F.relu(F.max_pool2d(self.norm1(self.conv1(_channels_last(x))), 2))
        x = F.relu(F.max_pool2d(self.norm2(self.conv2(x)), 2))
        x = F.relu(F.max_pool2d(self.norm3(self.conv3(x)), 2))
        return self.head(F.relu(self.hidden(x.flatten(1))))


class LeNet5(nn.Module):
    """LeNet-5 with ReLU: 61,706 parameters on one channel.

    :param pooling: ``"max"``, or ``"average"`` as in AdaptCL's released code.
    """

    def __init__(
        self,
        *,
        pooling: Literal["max", "average"] = "max",
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: Size = 32,
    ):
        super().__init__()
        if pooling not in ("max", "average"):
            remedy = 'give "max" or "average"'
            raise refusal("pooling", f"{pooling!r} is not known", remedy)
        self.pooling = pooling
        rows, columns = _check(
            16, image_size, num_classes=num_classes, in_channels=in_channels
        )
        self.conv1 = nn.Conv2d(in_channels, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.hidden1 = nn.Linear(16 * (rows // 4 - 3) * (columns // 4 - 3), 120)
        self.hidden2 = nn.Linear(120, 84)
        self.head = nn.Linear(84, num_classes)

    def _pooled(self, x: Tensor) -> Tensor:
        if self.pooling == "max":
            return F.relu(F.max_pool2d(x, 2))
        return F.avg_pool2d(F.relu(x), 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self._pooled(self.conv1(_channels_last(x)))
        x = self._pooled(self.conv2(x))
        x = F.relu(self.hidden1(x.flatten(1)))
        return self.head(F.relu(self.hidden2(x)))


class MLP(nn.Module):
    """Two hidden layers of ``width`` units over the flattened image."""

    def __init__(
        self,
        width: int = 100,
        *,
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: Size = 32,
    ):
        super().__init__()
        rows, columns = _check(
            1, image_size, width=width, num_classes=num_classes, in_channels=in_channels
        )
        self.hidden1 = nn.Linear(in_channels * rows * columns, width)
        self.hidden2 = nn.Linear(width, width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.hidden1(x.flatten(1)))
        return self.head(F.relu(self.hidden2(x)))


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.shortcut, self.stride = nn.Sequential(), stride
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.norm1(self.conv1(x)))
        if self.stride > 1:
            # Equal to a stride in the 1x1 convolution. With few channels, oneDNN's
            # channels-last kernel for that corrupts memory (its issue 6035).
            x = x[:, :, :: self.stride, :: self.stride]
        return F.relu(self.norm2(self.conv2(y)) + self.shortcut(x))


class ResNet18(nn.Module):
    """ResNet-18 for 32x32 inputs: a 3x3 stem and no first pooling.

    :param width: Channels of the first stage; each later stage doubles them.
    """

    def __init__(self, width: int = 64, *, num_classes: int = 10, in_channels: int = 3):
        super().__init__()
        _check(width=width, num_classes=num_classes, in_channels=in_channels)
        self.conv = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.blocks = nn.Sequential()
        inputs = width
        for stage in range(4):
            outputs = width * 2**stage
            self.blocks.append(_ResidualBlock(inputs, outputs, 2 if stage else 1))
            self.blocks.append(_ResidualBlock(outputs, outputs, 1))
            inputs = outputs
        self.head = nn.Linear(inputs, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.norm(self.conv(_channels_last(x))))
        return self.head(self.blocks(x).mean((2, 3)))


def _two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class UNet(nn.Module):
    """A U-Net of three levels, with w, 2w and 4w channels, for segmentation.

    It gives logits for each pixel of an image of any size.

    :param width: The number of channels w of the first level.
    """

    def __init__(self, width: int = 16, *, num_classes: int = 2, in_channels: int = 3):
        super().__init__()
        _check(width=width, num_classes=num_classes, in_channels=in_channels)
        self.down1 = _two_convolutions(in_channels, width)
        self.down2 = _two_convolutions(width, 2 * width)
        self.bottom = _two_convolutions(2 * width, 4 * width)
        self.up2 = _two_convolutions(6 * width, 2 * width)
        self.up1 = _two_convolutions(3 * width, width)
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        first = self.down1(x)
        second = self.down2(F.max_pool2d(first, 2, ceil_mode=True))
        x = self.bottom(F.max_pool2d(second, 2, ceil_mode=True))
        x = self.up2(torch.cat([second, F.interpolate(x, second.shape[2:])], 1))
        x = self.up1(torch.cat([first, F.interpolate(x, first.shape[2:])], 1))
        return self.head(x)
