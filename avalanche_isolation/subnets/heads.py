"""A task's head: its width, and the classes that it lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from avalanche_isolation.subnets.batches import Calling
from avalanche_isolation.subnets.modules import named_tensors, set_tensor

#: The logit of a class that a task lacks. It is finite in half precision.
ABSENT = -1e4

PLAIN_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WIDTH_ATTRIBUTES = ("out_features", "out_channels", "num_features")


@dataclass(frozen=True)
class Head:
    """The part of a network that has a slice for each output.

    ``Head()`` stands for none: the tasks of a language model have no outputs of their
    own.

    :param paths: Its modules. The first one receives the features.
    :param width: The number of outputs that the user built it with.
    :param axes: The tensors that are resized for each task, each with the axis that
        runs over the outputs. Without any, the head keeps its width.
    :param by_bias: Whether its biases can silence the classes that a task lacks.
    :param direct: Whether the network returns this layer's output as it is.
    """

    paths: tuple[str, ...] = ()
    width: int = 0
    axes: Mapping[str, int] = field(default_factory=dict)
    by_bias: bool = False
    direct: bool = False

    def holds(self, name: str) -> bool:
        """Whether the tensor ``name`` is a part of the head."""
        return name in self.axes or any(name.startswith(f"{p}.") for p in self.paths)

    def linear_layer(self, module: nn.Module) -> nn.Linear | None:
        """The head in ``module``, if it is one linear layer that gives the output."""
        layer = module.get_submodule(self.paths[0]) if self.direct else None
        return layer if type(layer) is nn.Linear and self.axes else None

    def width_for(self, outputs: Sequence[int]) -> int:
        """The head's width in a task with these outputs."""
        return max(outputs) + 1 if self.axes else self.width

    def resize(self, module: nn.Module, width: int, like: Mapping[str, Tensor]) -> None:
        """Give the head new tensors with ``width`` outputs, freshly initialised.

        :param like: The head's initial tensors, for layers that are not PyTorch's own.
        """
        for name, axis in self.axes.items():
            shape = list(like[name].shape)
            shape[axis] = width
            set_tensor(module, name, like[name].new_empty(shape))
        self.note_width(module, width)
        tensors, others = named_tensors(module), dict(self.axes)
        for path in self.paths:
            layer: Any = module.get_submodule(path)
            if isinstance(layer, PLAIN_LAYERS) and "weight" in layer._parameters:
                layer.reset_parameters()
                for name in "weight", "bias":
                    others.pop(f"{path}.{name}".lstrip("."), None)
        for name, axis in others.items():
            tensors[name].detach().copy_(_drawn_like(like[name], axis, width))

    def note_width(self, module: nn.Module, width: int) -> None:
        """Update attributes such as ``out_features``."""
        for path in self.paths if self.axes else ():
            layer = module.get_submodule(path)
            for attribute in vars(layer).keys() & _WIDTH_ATTRIBUTES:
                setattr(layer, attribute, width)

    def silenced_biases(self, module: nn.Module, absent: Tensor) -> dict[str, Tensor]:
        """Each layer's bias, or zeros, with :data:`ABSENT` where ``absent`` is true."""
        biases = {}
        for path in self.paths if self.by_bias else ():
            layer: Any = module.get_submodule(path)
            zero = next(layer.parameters()).new_zeros(())
            bias = zero if layer.bias is None else layer.bias
            biases[f"{path}.bias".lstrip(".")] = torch.where(absent, ABSENT, bias)
        return biases

    def silence(self, module: nn.Module, absent: Tensor, calling: Calling) -> None:
        """Make a finished copy give :data:`ABSENT` for the classes that it lacks."""
        for name, bias in self.silenced_biases(module, absent).items():
            path, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(path), attribute, nn.Parameter(bias.detach()))
        if not (self.by_bias and self.direct):
            module.register_buffer("absent_classes", absent, persistent=False)
            module.register_forward_hook(_silencing_hook(calling))

    def stored(self, name: str, tensor: Tensor, outputs: Sequence[int]) -> Tensor:
        """A head's tensor without the slices that its bias makes irrelevant."""
        return tensor[list(outputs)] if self.by_bias and name in self.axes else tensor

    def restored(self, name: str, tensor: Tensor, outputs: Sequence[int]) -> Tensor:
        """Undo :meth:`stored`, with zeros for the missing slices."""
        if not (self.by_bias and name in self.axes):
            return tensor
        spread = tensor.new_zeros(max(outputs) + 1, *tensor.shape[1:])
        spread[list(outputs)] = tensor
        return spread


def _drawn_like(initial: Tensor, axis: int, width: int) -> Tensor:
    """Draw a matrix at the scale of ``initial``, or repeat its gains and biases."""
    places = torch.arange(width, device=initial.device) % initial.shape[axis]
    repeated = initial.detach().index_select(axis, places)
    if repeated.numel() == width:
        return repeated
    return torch.randn_like(repeated) * initial.detach().square().mean().sqrt()


def _silencing_hook(calling: Calling) -> fx.GraphModule:
    """A forward hook made of torch operations, so that exports need nothing of ours."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    names = "module", "inputs", "output"
    module, _, output = (fx.Proxy(graph.placeholder(name), tracer) for name in names)
    logits = calling.main_output(output).transpose(calling.axis, -1)
    absent = module.absent_classes
    if calling.output is None:
        graph.output(
            logits.masked_fill(absent, ABSENT).transpose(calling.axis, -1).node
        )
    else:  # In place, which works inside a tuple or any other object.
        logits.masked_fill_(absent, ABSENT)
        graph.output(None)
    return fx.GraphModule(nn.Module(), graph, "SilenceAbsentClasses")


def absent_mask(outputs: Sequence[int], width: int, like: Tensor) -> Tensor | None:
    """Mark the head's outputs that a task lacks, if there are any."""
    if len(outputs) == width:
        return None
    absent = torch.ones(width, dtype=torch.bool)
    absent[list(outputs)] = False
    return absent.to(like.device)


def width_of(output: Tensor, axis: int = 1) -> int:
    """The number of outputs for each sample, or for each pixel or token."""
    return output.shape[axis] if output.dim() > 1 else 1


def pad_outputs(
    output: Tensor, width: int, value: float = ABSENT, axis: int = 1
) -> Tensor:
    """Widen ``output`` to at least ``width``, by default with absent classes."""
    if (missing := width - width_of(output, axis)) <= 0:
        return output
    output = output[:, None] if output.dim() == 1 else output
    padding = (0, 0) * (output.dim() - 1 - axis % output.dim()) + (0, missing)
    return nn.functional.pad(output, padding, value=value)
