"""Tensor names that outlast a release of transformers.

transformers renames a model's parameters between releases, and translates the names in
a published checkpoint as it loads them. Our files use those checkpoint names too.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

# Files up to version 2 have the names of the release that wrote them. These rules give
# the names that transformers 5.27 has for DINOv2 and for ViT.
_ATTENTION = (
    (r"attention\.attention\.([qkv])[a-z]+", r"attention.\1_proj"),
    (r"attention\.output\.dense", "attention.o_proj"),
)
_VIT = (
    (r"encoder\.layer\.", "layers."),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
)


def _pretrained(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost models of transformers in a network, each with its path."""
    library = sys.modules.get("transformers.modeling_utils")
    if library and isinstance(module, library.PreTrainedModel):
        yield prefix, module
    elif library:
        for name, child in module.named_children():
            yield from _pretrained(child, f"{prefix}{name}.")


def _checkpoint_names(module: nn.Module) -> dict[str, str]:
    """The name in a checkpoint of each tensor of transformers, by its present name."""
    names: dict[str, str] = {}
    for prefix, model in _pretrained(module):
        tensors = {n: t.to("meta") for n, t in model.state_dict().items()}
        present = {id(tensor): name for name, tensor in tensors.items()}
        if loading := sys.modules.get("transformers.core_model_loading"):
            model = copy.copy(model)
            model._weight_conversions = None  # Those of its class, not of its file.
            tensors = loading.revert_weight_conversion(model, tensors)
        names |= {
            prefix + present[id(tensor)]: prefix + name
            for name, tensor in tensors.items()
            if id(tensor) in present  # One that the library joins keeps its name.
        }
    return names


def _with_layers(names: Mapping[str, str]) -> dict[str, str]:
    """The names that change, and with them the paths of their layers."""
    layers = {a.rpartition(".")[0]: b.rpartition(".")[0] for a, b in names.items()}
    return {old: new for old, new in (layers | dict(names)).items() if old != new}


def stored_names(module: nn.Module) -> dict[str, str]:
    """What a file calls each tensor and layer whose name differs there."""
    return _with_layers(_checkpoint_names(module))


def present_names(module: nn.Module) -> dict[str, str]:
    """What ``module`` calls each tensor and layer whose name differs in a file."""
    names, found = _checkpoint_names(module), {}
    for rules in _ATTENTION + _VIT, _ATTENTION, ():
        for present, stored in names.items():
            for pattern, replacement in rules:
                stored = re.sub(pattern, replacement, stored)
            found[stored] = present
    return _with_layers(found | {name: name for name in names})


def renamed(tree: Any, names: Mapping[str, str]) -> Any:
    """A tree of plain data and tensors, with ``names`` replaced in keys and values."""
    if not names:
        return tree
    if isinstance(tree, Mapping):
        return {renamed(k, names): renamed(v, names) for k, v in tree.items()}
    if isinstance(tree, list | tuple):
        parts = [renamed(part, names) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    return names.get(tree, tree) if isinstance(tree, str) else tree


def library_release(module: nn.Module) -> str | None:
    """The library that defines a network's pretrained parts, with its release."""
    used = {type(layer).__module__.partition(".")[0] for layer in module.modules()}
    library = next((name for name in ("transformers", "timm") if name in used), None)
    return library and f"{library} {sys.modules[library].__version__}"
