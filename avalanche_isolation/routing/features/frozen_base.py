"""Features of a frozen base: what its head receives, and three layers before that."""

from __future__ import annotations

import operator
import threading
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from avalanche_isolation.routing.base import Network
from avalanche_isolation.routing.features.prompts import (
    PromptFeatures,
    find_prompt_taps,
)
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.prompts import can_generate

_DEPTHS = (0.5, 0.75, 1.0)  # Among the network's normalisation layers.
_RUNNING = threading.RLock()  # The hooks of a copy write to one place.


def find_taps(network: Network, x: Inputs) -> list[dict[str, Any]]:
    """Choose the layers to read, and note which axes to average in each."""
    if can_generate(network.structure):
        return find_prompt_taps(network, x)
    module, calling = network.base()
    seen: dict[str, Tensor] = {}
    for path, layer in module.named_modules():
        if path == network.head:
            layer.register_forward_pre_hook(lambda _, i, p=path: seen.update({p: i[0]}))
        elif "Norm" in type(layer).__name__:
            layer.register_forward_hook(lambda *call, p=path: seen.update({p: call[2]}))
    with torch.no_grad():
        batches.call(module, x, calling.arguments)
    size = (batches.count(x),)
    usable = {
        path: value
        for path, value in seen.items()
        if isinstance(value, Tensor) and value.shape[:1] == size and value.dim() > 1
    }
    norms = [path for path in usable if path != network.head]
    paths = [norms[round(depth * (len(norms) - 1))] for depth in _DEPTHS if norms]
    mask = x.get("attention_mask") if isinstance(x, dict) else None
    taps = []
    for path in dict.fromkeys([*paths, *usable.keys() & {network.head}]):
        value, layer = usable[path], module.get_submodule(path)
        width = next((len(p) for p in layer.parameters() if p.dim() == 1), None)
        last = isinstance(layer, nn.Linear) or (
            value.shape[-1] == width and (value.shape[1] != width or value.dim() == 3)
        )
        last = last and not isinstance(layer, nn.modules.batchnorm._NormBase)
        taps.append(
            {
                "path": path,
                "input": path == network.head,
                "axis": -1 if last else 1,
                "masked": mask is not None and value.shape[:-1] == mask.shape,
            }
        )
    return taps


def base_features(network: Network, taps: list[dict[str, Any]]) -> nn.Module:
    """The module that reads what :func:`find_taps` chose."""
    return (PromptFeatures if "prompt" in taps[0] else BaseFeatures)(network, taps)


def _hook(place: int, of_input: bool) -> fx.GraphModule:
    """A hook made of torch operations, so that exports need nothing of ours."""
    graph = fx.Graph()
    layer, inputs, output = map(graph.placeholder, ("layer", "inputs", "output"))
    value = graph.call_function(operator.getitem, (inputs, 0)) if of_input else output
    taps = graph.call_function(getattr, (layer, "taps"))
    copy = graph.call_method("clone", (value,))  # A ReLU may follow in place.
    graph.call_method("__setitem__", (taps, place, copy))
    graph.output(None)
    return fx.GraphModule(nn.Module(), graph, "Tap")


def _collector(count: int) -> fx.GraphModule:
    """A hook that makes the network return what its layers have tapped."""
    graph = fx.Graph()
    network, *_ = map(graph.placeholder, ("network", "inputs", "output"))
    taps = graph.call_function(getattr, (network, "taps"))
    graph.output([graph.call_method("pop", (taps, place)) for place in range(count)])
    return fx.GraphModule(nn.Module(), graph, "CollectTaps")


class BaseFeatures(nn.Module):
    """Each tapped layer's mean over positions, scaled to a length of 1."""

    is_network = True

    def __init__(self, network: Network, taps: list[dict[str, Any]]):
        super().__init__()
        self.frozen, self.calling = network.base()
        self.taps, tapped = taps, {}  # type: ignore[var-annotated]
        for place, tap in enumerate(taps):
            layer = self.frozen.get_submodule(tap["path"])
            vars(layer)["taps"] = tapped
            layer.register_forward_hook(_hook(place, tap["input"]))
        vars(self.frozen)["taps"] = tapped
        self.frozen.register_forward_hook(_collector(len(taps)))

    def forward(self, x: Inputs) -> Tensor:
        return self.encode(x)[0]

    def encode(self, x: Inputs) -> tuple[Tensor, Tensor | None]:
        """The features, and what the head receives if that is tapped."""
        head_input = None
        calling, parts = self.calling, []
        ordered, named = batches.as_arguments(x, calling.inputs, calling.arguments)
        with _RUNNING:
            values = self.frozen(*ordered, **named)
        for place, tap in enumerate(self.taps):
            head_input = values[place] if tap["input"] else head_input
            value = values[place].float().movedim(tap["axis"], -1)
            if tap["masked"]:
                mask = x["attention_mask"]  # Some networks pad further by themselves.
                value = value[:, : mask.shape[1]] * mask.unsqueeze(-1)
            parts.append(F.normalize(value.unsqueeze(1).flatten(1, -2).sum(1)))
        return torch.cat(parts, 1), head_input
