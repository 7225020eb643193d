"""Activation checkpointing, which runs layers again during the backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd import Variable

from avalanche_isolation.subnets.batches import tensors_in

#: A dict of a module's, one of its keys, and a value for that.
_Entry = tuple[dict[str, Any], str, Any]


def _write(entries: list[_Entry]) -> None:
    for table, key, value in entries:
        table[key] = value


@contextmanager
def _written(during: list[_Entry], after: list[_Entry]) -> Iterator[None]:
    _write(during)
    try:
        yield
    finally:
        _write(after)


def hold_during_backward(
    output: Any,
    module: nn.Module,
    tensors: Mapping[str, Tensor],
    modes: Mapping[nn.Module, bool],
) -> None:
    """Make ``module`` what it was for ``output``, while that is backpropagated.

    :param tensors: Those that it computed with in place of its own, by name.
    :param modes: The layers whose ``training`` flag was another.
    """
    if not (ends := [each for each in tensors_in(output) if each.grad_fn is not None]):
        return
    during: list[_Entry] = [(vars(m), "training", mode) for m, mode in modes.items()]
    layers = dict(module.named_modules(remove_duplicate=False))
    for name, tensor in tensors.items():
        path, _, key = name.rpartition(".")
        for table in layers[path]._parameters, layers[path]._buffers:
            during += [(table, key, tensor)] if key in table else []
    after = [(table, key, table[key]) for table, key, _ in during]

    def begin(gradient: Tensor) -> None:
        # A pass that fails drops its callbacks, which ends the context just as well.
        context = ExitStack()
        context.enter_context(_written(during, after))
        Variable._execution_engine.queue_callback(context.close)

    for end in ends:
        end.register_hook(begin)
