"""Pretrained models of timm and transformers, by published name or from a folder.

This package imports no Avalanche, and each library only for its own kind of model.
"""

from avalanche_isolation.models.backbones.backbone import Backbone, network_for
from avalanche_isolation.models.backbones.libraries import quietly
from avalanche_isolation.models.backbones.text import load_tokenizer

__all__ = ["Backbone", "load_tokenizer", "network_for", "quietly"]
