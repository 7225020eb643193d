"""Finding the head: the tensors whose size decides the width of the output.

Candidates are widened on a copy of the network, which then runs on a few samples. So
the head can be any module, be reparametrised, be followed by more, or come twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from avalanche_isolation._errors import Problem, raise_any, refusal, suggest
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Calling, Inputs
from avalanche_isolation.subnets.heads import PLAIN_LAYERS, Head, width_of
from avalanche_isolation.subnets.modules import clone, named_tensors, set_tensor, slots
from avalanche_isolation.subnets.prompts import can_generate

#: What a user gives as ``head``: no path, one, or several.
HeadPaths = str | Sequence[str] | None

_MOST_CANDIDATES = 6  # Every combination of them may be tried.
# A silenced logit lies this far below the others, whose log probabilities move no more
# than half precision rounds them.
_SILENCED_BY, _UNMOVED = 100, 1e-2


def _named(head: Any) -> tuple[str, ...]:
    if isinstance(head, list | tuple):
        return tuple(head)
    return () if head is None else (head,)


def _layers(module: nn.Module) -> dict[str, nn.Module]:
    """The modules that hold parameters themselves, reparametrised or not."""
    return {
        path: layer
        for path, layer in module.named_modules()
        if "parametrizations" not in path.split(".")
        and (parametrize.is_parametrized(layer) or list(layer.parameters(False)))
    }


def _matrix_layers(module: nn.Module) -> list[str]:
    return [
        path
        for path, layer in _layers(module).items()
        if any(is_lazy(each) or each.dim() > 1 for each in layer.parameters())
    ]


def head_problems(module: nn.Module, head: HeadPaths) -> list[Problem]:
    """Check that the network can have a head, and that the user's paths exist."""
    if not (candidates := _matrix_layers(module)):
        reason = "it has no linear or convolutional layer to serve as the head"
        return [Problem("model", reason, "end the network in an nn.Linear")]
    known = [path for path, layer in module.named_modules() if list(layer.parameters())]
    return [
        Problem(
            "head",
            f"{path!r} names no layer of the model that has weights",
            f"leave head out, or {suggest(path, candidates[-5:])}",
        )
        for path in _named(head)
        if path not in known
    ]


def _has_no_head(module: nn.Module, head: HeadPaths) -> bool:
    """A language model's vocabulary head is shared like any other layer."""
    return head is None and can_generate(module)


def guess_head(module: nn.Module, head: HeadPaths) -> Head:
    """The head as far as it shows without a batch: by default, the last layer."""
    if _has_no_head(module, head):
        return Head()
    return Head(_named(head) or tuple(_matrix_layers(module)[-1:]))


def run_on(module: nn.Module, x: Inputs, arguments: tuple[int, ...] = ()) -> Any:
    """Call the user's network, and turn a failure into a refusal."""
    try:
        return batches.call(module, x, arguments)
    except Exception as error:
        raise refusal(
            "model",
            f"it fails on a batch of {batches.describe(x)} "
            f"({type(error).__name__}: {error})",
            "match the network to the stream's inputs: their names, shape and type",
        ) from error


class _Search:
    def __init__(
        self, module: nn.Module, x: Inputs, arguments: tuple[int, ...], axis: int
    ):
        self.module, self.x, self.arguments, self.axis = module, x, arguments, axis
        self.outputs: dict[str, Any] = {}
        twin = self._copy()
        for path, layer in _layers(twin).items():
            layer.register_forward_hook(lambda *call, p=path: self._note(p, call[-1]))
        self.widths = self._widths(run_on(twin.train(), x, arguments))
        whole = run_on(twin.eval(), x, arguments)
        self.calling = Calling.of(module, x, whole, arguments, axis)
        self.output = batches.main_output(whole)
        self.width = width_of(self.output, axis)

    def _note(self, path: str, output: Any) -> None:
        self.outputs.pop(path, None)  # The order is that of the last calls.
        self.outputs[path] = output

    def _copy(self) -> nn.Module:
        """A copy that shares the weights, which nothing here writes."""
        return clone(self.module, dict(self.module.named_parameters()))

    def _widths(self, output: Any) -> list[int]:
        return [
            width_of(each, self.axis)
            for each in batches.tensors_in(output)
            if each.dim()
        ]

    def candidates(self, within: tuple[str, ...]) -> Iterator[Head]:
        """Each layer or bare tensor that is as wide as the output, last call first."""
        places, parameters = slots(self.module), self.module.named_parameters()
        frozen = {name for name, each in parameters if not each.requires_grad}
        # A layer is never called if the network reads its weight itself.
        uncalled = [path for path in _layers(self.module) if path not in self.outputs]
        for path in reversed([*uncalled, *self.outputs]):
            if within and not Head(within).holds(f"{path}."):
                continue
            layer = self.module.get_submodule(path)
            whole = all(n == "parametrizations" for n, _ in layer.named_children())
            prefix = f"{path}." * bool(path)
            owned = [
                *layer.named_parameters("", whole),
                *layer.named_buffers("", whole),
            ]
            axes = {prefix + n: self._axis(layer, n, tensor) for n, tensor in owned}
            found = {name: axis for name, axis in axes.items() if axis is not None}
            if any(places.get(name) != [name] or name in frozen for name in found):
                continue  # A tied or frozen tensor keeps its shape.
            if whole and found:
                yield Head((path,), self.width, found)
            elif not whole:
                yield from (Head((), self.width, dict([one])) for one in found.items())

    def _axis(self, layer: nn.Module, name: str, tensor: Tensor) -> int | None:
        axes = [axis for axis, size in enumerate(tensor.shape) if size == self.width]
        known = isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)
        if self.width == 1 and not (known and ("weight" in name or "bias" in name)):
            return None  # Any scale or temperature would match.
        if known and not name.endswith("_v") and tensor.dim() > 1:
            axes = [a for a in axes if a == int(getattr(layer, "transposed", False))]
        elif known and name.endswith("_v") and tensor.dim() == 1:
            return None  # Spectral norm's vector over the inputs.
        return axes[0] if axes else None

    def _resized(self, head: Head, width: int) -> nn.Module:
        twin, tensors = self._copy(), named_tensors(self.module)
        for name in filter(head.holds, tensors):  # Resetting a layer may write these.
            set_tensor(twin, name, tensors[name].clone())
        if head.axes:
            head.resize(twin, width, tensors)
        return twin

    def following(self, head: Head) -> int:
        """How many outputs grow with ``head``, or 0 if the main output does not."""
        try:
            twin = self._resized(head, self.width + 1)
            widths = self._widths(batches.call(twin.train(), self.x, self.arguments))
            output = batches.call(twin.eval(), self.x, self.arguments)
        except Exception:  # Whatever the network raises, this was not its head.
            return 0
        shape = batches.main_output(output).shape
        if (
            shape[:1] != self.output.shape[:1]
            or len(shape) < 2
            or shape[self.axis] != self.width + 1
        ):
            return 0
        return sum(a != b for a, b in zip(widths, self.widths, strict=False))

    def _outputs_second(self, twin: nn.Module) -> Tensor:
        """A copy's main output, with the head's outputs along axis 1."""
        output = batches.main_output(batches.call(twin, self.x, self.arguments))
        return output.movedim(self.axis, 1) if output.dim() > 1 else output

    def bias_silences(self, head: Head) -> bool:
        """Whether a very low bias removes one class, and leaves the others alone."""
        layers = [self.module.get_submodule(path) for path in head.paths]
        plain = all(
            isinstance(layer, PLAIN_LAYERS) and "weight" in layer._parameters
            for layer in layers
        )
        own = {f"{p}.{n}".lstrip(".") for p in head.paths for n in ("weight", "bias")}
        width = max(self.width, 3) if head.axes else self.width
        if not (plain and layers and head.axes.keys() <= own and width > 1):
            return False
        twin = self._resized(head, width).eval()
        before = self._outputs_second(twin)
        absent = torch.arange(width, device=before.device) == 0
        try:
            replace(head, by_bias=True, direct=True).silence(twin, absent, Calling())
            after = self._outputs_second(twin)
        except Exception:  # Its bias has another width than the output.
            return False
        old, new = (
            each.float().log_softmax(1) for each in (before[:, 1:], after[:, 1:])
        )
        lowered = (after[:, 0] < after[:, 1:].amin(1) - _SILENCED_BY).all()
        return bool(lowered) and torch.allclose(old, new, atol=_UNMOVED)


def _joined(heads: Sequence[Head]) -> Head:
    paths = tuple(path for head in reversed(heads) for path in head.paths)
    axes = {name: axis for head in heads for name, axis in head.axes.items()}
    return Head(paths, heads[0].width, axes)


@torch.no_grad()
def find_head(
    module: nn.Module,
    x: Inputs,
    head: HeadPaths,
    arguments: tuple[int, ...] = (),
    axis: int = 1,
) -> tuple[Head, Calling]:
    """Find the head, under ``head`` or among all layers, and how the network is called.

    :param x: Two samples or more.
    :param axis: That of the output along which the head's outputs lie.
    :raises IsolationError: If the network fails, or ``head`` is not its output layer.
    """
    raise_any(head_problems(module, head))
    if _has_no_head(module, head):
        twin = clone(module, dict(module.named_parameters())).eval()
        return Head(), Calling.of(
            module, x, run_on(twin, x, arguments), arguments, axis
        )
    search = _Search(module, x, arguments, axis)
    candidates = list(search.candidates(_named(head)))
    last = candidates[:_MOST_CANDIDATES]
    groups = itertools.chain(
        itertools.combinations(candidates, 1),
        *(itertools.combinations(last, size) for size in range(2, len(last) + 1)),
    )
    chosen = next((list(g) for g in groups if search.following(_joined(g))), [])
    if chosen and search.widths.count(search.width) > 1:  # Auxiliary heads.
        for other in (c for c in candidates if c not in chosen):
            more = [other, *chosen]
            if search.following(_joined(more)) > search.following(_joined(chosen)):
                chosen = more
    found = _joined(chosen) if chosen else _fixed_head(search, _named(head))
    direct = (
        len(found.paths) == 1 and search.outputs.get(found.paths[0]) is search.output
    )
    by_bias = search.bias_silences(found)
    return replace(found, by_bias=by_bias, direct=direct), search.calling


def _fixed_head(search: _Search, named: tuple[str, ...]) -> Head:
    """The output layer of a network whose width cannot change."""
    matrices = _matrix_layers(search.module)
    fitting = [
        path
        for path, output in search.outputs.items()
        if path in matrices
        and isinstance(output, Tensor)
        and search.width in (width_of(output), output.shape[-1])
        and path  # The network itself is not its own head.
    ]
    if named and not any(Head(named).holds(f"{path}.") for path in fitting):
        reason = "the model's output does not follow the width of this layer"
        remedy = "leave head out, or name every layer that gives the logits"
        raise refusal(", ".join(named), reason, remedy)
    return Head(named or tuple(fitting[-1:]), search.width)
