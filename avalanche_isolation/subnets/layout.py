"""Which of a module's tensors are shared, private or frozen."""

from __future__ import annotations

import difflib
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from avalanche_isolation._errors import Problem, raise_any
from avalanche_isolation.subnets.heads import HEAD_TYPES
from avalanche_isolation.subnets.modules import clone, named_tensors

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_MATRIX_LAYERS = (
    nn.Linear,
    nn.Bilinear,
    nn.modules.conv._ConvNd,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
    *_EMBEDDINGS,
)
_WRAPPERS = (
    torch.jit.ScriptModule,
    nn.DataParallel,
    nn.parallel.DistributedDataParallel,
)


@dataclass(frozen=True)
class Layout:
    """The role of each tensor, by its first name in the module.

    :param shared: Weight matrices, whose entries the ledger hands out.
    :param private: Buffers and other parameters, which each task has for itself.
    :param frozen: Parameters that the user froze, the same for every task.
    :param head: The path of the output layer.
    :param resized: The head's tensors, if each task gets its own, of its own width.
    :param arguments: What ``forward`` takes after the input.
    """

    shared: tuple[str, ...]
    private: tuple[str, ...]
    frozen: tuple[str, ...]
    head: str
    resized: tuple[str, ...]
    arguments: tuple[int, ...] = ()


def slots(module: nn.Module) -> dict[str, list[str]]:
    """Every place that holds each tensor; tied weights have several."""
    names = {id(tensor): name for name, tensor in named_tensors(module).items()}
    places: dict[str, list[str]] = {name: [] for name in names.values()}
    for path, part in module.named_modules():
        for attribute, tensor in [*part._parameters.items(), *part._buffers.items()]:
            if tensor is not None:
                places[names[id(tensor)]].append(f"{path}.{attribute}".lstrip("."))
    return places


def _is_matrix(module: nn.Module, place: str) -> bool:
    path, _, attribute = place.rpartition(".")
    layer = module.get_submodule(path)
    if isinstance(layer, ParametrizationList):
        layer = module.get_submodule(".".join(path.split(".")[:-2]))
    gain = attribute.endswith("_g") or attribute == "original0"  # Of weight norm.
    return (
        isinstance(layer, _MATRIX_LAYERS)
        and module.get_parameter(place).dim() > 1
        and not (gain or attribute.startswith("bias"))
    )


def _layer_problems(path: str, part: nn.Module) -> list[Problem]:
    found = []
    if isinstance(part, _WRAPPERS) or hasattr(part, "_orig_mod"):
        reason = f"{type(part).__name__} hides the weights of the network in it"
        found.append(Problem(path, reason, "give the plain nn.Module"))
    if any(is_lazy(tensor) for tensor in part.parameters(recurse=False)):
        reason = "a lazy weight has no shape yet"
        found.append(Problem(path, reason, "run one batch through the model first"))
    elif any(tensor.is_meta for tensor in part.parameters(recurse=False)):
        reason = "a weight on the meta device has no values"
        found.append(Problem(path, reason, "build the model on a real device"))
    if isinstance(part, _EMBEDDINGS) and part.max_norm is not None:
        reason = "max_norm rewrites the weights of finished tasks"
        found.append(Problem(path, reason, "set max_norm=None"))
    if isinstance(part, _EMBEDDINGS) and part.sparse:
        reason = "a sparse gradient cannot pass through a mask"
        found.append(Problem(path, reason, "set sparse=False"))
    return found


def _head_problems(candidates: list[str], head: str | None) -> list[Problem]:
    if not candidates:
        reason = "it has no linear or convolutional layer to serve as the head"
        return [Problem("model", reason, "end the network in an nn.Linear")]
    if head is None or head in candidates:
        return []
    nearest = difflib.get_close_matches(str(head), candidates, 1) or candidates[-1:]
    reason = f"{head!r} names no linear or convolutional layer of the model"
    return [Problem("head", reason, f"name the output layer, such as {nearest[0]!r}")]


def _head_candidates(module: nn.Module) -> list[str]:
    return [path for path, m in module.named_modules() if isinstance(m, HEAD_TYPES)]


def model_problems(module: object, head: str | None) -> list[Problem]:
    """Everything about the module's structure that prevents isolation."""
    if not isinstance(module, nn.Module):
        reason = f"{type(module).__name__} is not a network"
        return [Problem("model", reason, "give a torch.nn.Module")]
    found = [
        problem
        for path, part in module.named_modules()
        for problem in _layer_problems(path or "model", part)
    ]
    found += _head_problems(_head_candidates(module), head)
    if found:
        return found
    try:
        clone(module, named_tensors(module))
    except Exception as error:
        remedy = "remove the attribute that copy.deepcopy refuses"
        found.append(Problem("model", f"it cannot be copied ({error})", remedy))
    if not _roles(module, head, shared_head=False).shared:
        reason = "it has no trainable weight matrix to share, apart from the head"
        found.append(Problem("model", reason, "add or unfreeze a hidden layer"))
    return found


def _roles(
    module: nn.Module,
    head: str | None,
    shared_head: bool,
    arguments: tuple[int, ...] = (),
) -> Layout:
    head = _head_candidates(module)[-1] if head is None else head
    places, parameters = slots(module), dict(module.named_parameters())
    frozen = tuple(name for name, p in parameters.items() if not p.requires_grad)
    own = [
        f"{head}.{name}".lstrip(".")
        for name, _ in module.get_submodule(head).named_parameters()
    ]
    # A tied, frozen or reparametrised head keeps its shape and its ties.
    plain = f"{head}.weight".lstrip(".") in own and all(
        places.get(name) == [name] and name not in frozen for name in own
    )
    resized = tuple(own) if plain and not shared_head else ()
    shared = tuple(
        name
        for name in parameters
        if name not in frozen + resized
        and any(_is_matrix(module, place) for place in places[name])
    )
    private = tuple(name for name in places if name not in shared + frozen)
    return Layout(shared, private, frozen, head, resized, arguments)


def analyse(
    module: nn.Module,
    head: str | None = None,
    *,
    shared_head: bool = False,
    arguments: tuple[int, ...] = (),
) -> Layout:
    """Give each tensor its role. Without ``head``, the last candidate is taken.

    :raises IsolationError: With every problem, if the module cannot be isolated.
    """
    raise_any(model_problems(module, head))
    return _roles(module, head, shared_head, arguments)
