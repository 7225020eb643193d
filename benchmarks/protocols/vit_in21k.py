"""The frozen ViT-B/16 of ImageNet-21k, with the inputs that RanPAC gives it."""

from __future__ import annotations

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.models import CachedFeatures

_NAME, _SIDE = "hf-hub:timm/vit_base_patch16_224.augreg_in21k", 224


class _Enlarging(nn.Module):
    """The network in bfloat16, on bicubic enlargements with pixels in [0, 1]."""

    def __init__(self, num_classes: int):
        super().__init__()
        self.vit = timm.create_model(_NAME, pretrained=True, num_classes=0).bfloat16()
        for block in self.vit.blocks:
            block.attn.fused_attn = False  # On a CPU this halves attention's time.
        self.head = nn.Linear(self.vit.num_features, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        pixels = ((x + 1) * 127.5).round().to(torch.uint8).cpu()
        pixels = F.interpolate(pixels, _SIDE, mode="bicubic", antialias=True)
        return self.head(self.vit((pixels.to(x) / 255).bfloat16()).float())


def frozen(
    *, num_classes: int, image_size: int, earlier_layers: bool = False
) -> CachedFeatures:
    """A linear head on its features. The stream gives small images, in [-1, 1]."""
    example = torch.zeros(2, 3, image_size, image_size)
    network = _Enlarging(num_classes).eval()
    return CachedFeatures(network, example, earlier_layers=earlier_layers)
