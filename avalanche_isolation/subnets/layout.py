"""Which of a module's tensors are shared, private or frozen."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from avalanche_isolation._errors import Problem
from avalanche_isolation.subnets.batches import Calling
from avalanche_isolation.subnets.head_search import HeadPaths, head_problems
from avalanche_isolation.subnets.heads import Head
from avalanche_isolation.subnets.modules import clone, named_tensors, slots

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
    :param private: The head, buffers and other parameters: each task has its own.
    :param frozen: Parameters that the user froze, the same for every task.
    """

    shared: tuple[str, ...]
    private: tuple[str, ...]
    frozen: tuple[str, ...]
    head: Head
    calling: Calling


def layer_of(module: nn.Module, name: str) -> nn.Module:
    """The layer that computes with the tensor ``name``."""
    path = name.rpartition(".")[0]
    layer = module.get_submodule(path)
    if isinstance(layer, ParametrizationList):
        return module.get_submodule(".".join(path.split(".")[:-2]))
    return layer


def is_transposed(kind: type[nn.Module]) -> bool:
    """Whether it is the linear layer of GPT-2, which has a row for each input."""
    return kind.__name__ == "Conv1D"


def _is_matrix(module: nn.Module, place: str, head: Head) -> bool:
    layer, attribute = layer_of(module, place), place.rpartition(".")[2]
    gain = attribute.endswith("_g") or attribute == "original0"  # Of weight norm.
    linear = is_transposed(type(layer))
    return (
        (isinstance(layer, _MATRIX_LAYERS) or linear or head.holds(place))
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


def model_problems(module: object, head: HeadPaths) -> list[Problem]:
    """Everything about the module's structure that prevents isolation."""
    if not isinstance(module, nn.Module):
        reason = f"{type(module).__name__} is not a network"
        return [Problem("model", reason, "give a torch.nn.Module")]
    found = [
        problem
        for path, part in module.named_modules()
        for problem in _layer_problems(path or "model", part)
    ]
    found += head_problems(module, head)
    if found:
        return found
    try:
        clone(module, named_tensors(module))
    except Exception as error:
        remedy = "remove the attribute that copy.deepcopy refuses"
        found.append(Problem("model", f"it cannot be copied ({error})", remedy))
    return found


def analyse(
    module: nn.Module, head: Head, calling: Calling, *, shared_head: bool = False
) -> Layout:
    """Give each tensor its role. A head that is tied to another layer is shared."""
    places, parameters = slots(module), dict(module.named_parameters())
    frozen = tuple(name for name, p in parameters.items() if not p.requires_grad)
    shared = tuple(
        name
        for name in parameters
        if name not in frozen
        and (shared_head or not all(map(head.holds, places[name])))
        and any(_is_matrix(module, place, head) for place in places[name])
    )
    private = tuple(name for name in places if name not in shared + frozen)
    return Layout(shared, private, frozen, head, calling)
