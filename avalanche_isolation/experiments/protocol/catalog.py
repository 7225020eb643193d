"""The methods and models that a study can name. Importing it loads no PyTorch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_REPLAYED = 500  # Samples. At 32x32 pixels they take fewer bytes than ``cnn``.
_FIXED_RATE = 0.75  # A task keeps a quarter of the free weights, which leaves room.


@dataclass(frozen=True)
class Entry:
    """What the name of a method or a model stands for.

    :param target: The class, as ``module:name``.
    :param defaults: Options that differ from the class's own defaults.
    :param policy: The strategy's argument that takes a policy, and the policy's
        class. Options that the policy knows go to the policy.
    """

    target: str
    description: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    policy: tuple[str, str] | None = None


def _method(name: str, description: str) -> Entry:
    return Entry(f"avalanche_isolation.training:{name}", description)


def _baseline(name: str, description: str) -> Entry:
    return Entry(f"avalanche_isolation.training.baselines:{name}", description)


def _replaying(name: str, description: str) -> Entry:
    return Entry(f"avalanche.training:{name}", description, {"mem_size": _REPLAYED})


def _ablation(argument: str, name: str, description: str, **defaults: Any) -> Entry:
    policy = (argument, f"avalanche_isolation.{argument}:{name}")
    target = "avalanche_isolation.training:GRAPA"
    return Entry(target, f"GRAPA {description}", defaults, policy)


def _model(name: str, description: str, **defaults: Any) -> Entry:
    return Entry(f"avalanche_isolation.models.networks:{name}", description, defaults)


_MAIN = {
    "grapa": _method("GRAPA", "reuse by gradient vote, pruning rate by A2C search"),
    "grapa-plus": _method("GRAPAPlus", "reuse learned per weight, within a budget"),
    "graft": _method("Graft", "a head and a sparse mask over a pretrained base"),
    "adaptcl": _method("AdaptCL", "learned sparsity, one view for all domains"),
    "adaptcl-routed": _method("RoutedAdaptCL", "learned sparsity, a view per domain"),
}
_PEERS = {
    "packnet-private": _method("IsolatedPackNet", "PackNet with norms per task"),
    "packnet-star": _method("PackNetStar", "PackNet tested with all its weights"),
    "partition": _method("Partition", "PackNet without any reuse of frozen weights"),
    "h2": _method("H2", "reuse by Fisher vote, fixed pruning rate"),
    "growbrain": _method("GrowBrain", "generated gates over the frozen weights"),
    "wsn": _method("WSN", "winning subnetworks: each layer's best-scored weights"),
    "supsup": _method("SupSup", "a mask for each task over fixed random weights"),
    "piggyback": _method("Piggyback", "a mask for each task over pretrained weights"),
    "lora": _method("LoRA", "a low-rank change for each task to pretrained weights"),
}
_ABLATIONS = {
    "grapa-reuse-all": _ablation("reuse", "ReuseAll", "with no reuse filter"),
    "grapa-reuse-none": _ablation("reuse", "ReuseNone", "with no reuse"),
    "grapa-random-reuse": _ablation("reuse", "RandomReuse", "with a random vote"),
    "grapa-fixed-rate": _ablation(
        "allocation", "FixedRate", "with one pruning rate", rate=_FIXED_RATE
    ),
    "grapa-linear-decay": _ablation(
        "allocation", "LinearDecay", "with a pruning rate that falls task by task"
    ),
    "grapa-bisection": _ablation("allocation", "Bisection", "searching by bisection"),
    "grapa-random-search": _ablation(
        "allocation", "RandomSearch", "searching at random"
    ),
}
_BASELINES = {
    "naive": _baseline("FineTuning", "fine-tuning"),
    "independent": _baseline("Independent", "a separate network per experience"),
    "joint": _baseline("Joint", "one network trained on all experiences at once"),
    "ncm": _baseline("NearestMean", "the nearest class mean of frozen features"),
    "slda": _baseline("StreamingLDA", "streaming LDA on frozen features"),
    "ranpac": _baseline("RanPAC", "ridge regression on randomly expanded features"),
    "lwf": _baseline("FairLwF", "Avalanche's Learning without Forgetting"),
    "ewc": _baseline("FairEWC", "Avalanche's Elastic Weight Consolidation"),
    "packnet": _baseline("FairPackNet", "Avalanche's PackNet, with equal shares"),
    "replay": _replaying("Replay", "Avalanche's experience replay"),
    "der++": _replaying("DER", "Avalanche's DER++: replay of samples and logits"),
}
#: The methods by their headings, in the order in which ``list`` shows them.
METHOD_GROUPS = {
    "Methods": _MAIN,
    "Other isolation methods": _PEERS,
    "Baselines": _BASELINES,
    "Ablations of GRAPA": _ABLATIONS,
}
METHODS = _MAIN | _PEERS | _ABLATIONS | _BASELINES

MODELS = {
    "cnn": _model("LightCNN", "three conv-BN-pool blocks, width 32", width=32),
    "cnn8": _model("LightCNN", "three conv-BN-pool blocks, width 8", width=8),
    "lenet5": _model("LeNet5", "LeNet-5"),
    "resnet18": _model("ResNet18", "ResNet-18 for 32x32 inputs, width 64"),
    "mlp": _model("MLP", "two hidden layers, width 100"),
    "unet": _model("UNet", "a U-Net of three levels for segmentation, width 16"),
}


def pretrained_source(name: str, folder: Path) -> str | None:
    """The folder or published name that a model's name stands for, if it is one.

    :param folder: Where a relative path starts.
    """
    if name in MODELS or not name:
        return None
    if os.path.isdir(path := folder / os.path.expanduser(name)):
        return str(path.absolute())
    if ":" in name or "/" not in name:
        return None
    return str(path.absolute()) if name.startswith((".", "~")) else name
