"""The checks that a task computes the same once it is frozen, and is worth keeping."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.active.gates import Gate
from avalanche_isolation.subnets.active.layers import Layer
from avalanche_isolation.subnets.active.task import ActiveTask
from avalanche_isolation.subnets.heads import ABSENT
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.objectives import Objective
from avalanche_isolation.subnets.precision import all_finite
from avalanche_isolation.subnets.weights import NEARLY_ZERO, Change, TaskWeights

_ZERO = 2 * NEARLY_ZERO  # Under weight norm, a pruned entry is not quite 0.
_LEAST_SAMPLES = 32  # Fewer cannot show that a task is at chance.
_SHIFTS = 4  # Chance is measured on so many wrong pairings of each batch.
_ANY_ANSWER_FITS = 0.99  # Chance scores this high where a task has only one class.
_STANDARD_ERRORS = 2  # A task must beat chance by so many.
_HALF_ROUNDING = 2e-3  # About two units in the last place of float16.
# Freezing may move an output by this share of the largest, plus a little.
_OUTPUT_SHARE, _OUTPUT_SLACK = 0.02, 1e-4


def _close(new: Tensor, old: Tensor) -> Tensor:
    """Where two tensors agree, up to the rounding of half precision."""
    tolerance = max(_HALF_ROUNDING, 4 * torch.finfo(old.dtype).eps)
    return (new - old).abs() <= tolerance * (old.abs() + old.abs().mean())


@torch.no_grad()
def packed_changes(gate: Gate, layers: Mapping[str, Layer]) -> dict[str, Change]:
    """The gate's task weights as they will be stored.

    :raises IsolationError: If they cannot be stored, or come back as other weights.
    """
    packed = {}
    for name, weights in gate.task_weights().items():
        if name not in layers or not isinstance(weights, TaskWeights):
            reason = f"its task weights for {name!r} name no layer, or have no kind"
            remedy = "return TaskWeights objects under names from trial.layers"
            raise refusal(type(gate).__name__, reason, remedy)
        change, values = Change.of(weights), layers[name].values
        try:
            files.flatten(change.stored)
        except TypeError as error:
            remedy = "give it only tensors and plain data, or override pack and unpack"
            reason = f"it cannot be stored ({error})"
            raise refusal(weights.kind, reason, remedy) from error
        before, after = weights.compose(values), change.unpack(values).compose(values)
        same = torch.equal(after, before) or _close(after, before).all()
        if not same and all_finite([before]):
            reason = f"{name} changes when it is packed and unpacked"
            raise refusal(weights.kind, reason, "store all that compose reads")
        packed[name] = change
    return packed


def _only_pruned(layer: Layer, old: Tensor, new: Tensor, retrains: bool) -> bool:
    whole = torch.where(layer.free | layer.private, layer.parameter, layer.values)
    returns, goes = old.abs() <= _ZERO, (new.abs() <= _ZERO) & _close(whole, old)
    fine = _close(new, old) | returns | goes
    if retrains:
        fine |= (old * whole >= 0) & (old.abs() <= whole.abs())
    return bool(fine.all())


def _unchanging(layer: Layer, weight: Tensor) -> Tensor:
    """A copy of ``weight``, unless it is the ledger's, which nothing writes."""
    return weight if weight is layer.values else weight.clone()


@torch.no_grad()
def settle(task: ActiveTask, retrains: bool) -> None:
    """Turn what the gates have learned into fixed masks and task weights.

    Weights may be pruned or return. A soft mask may become a hard one if training goes
    on afterwards.

    :raises IsolationError: If a weight changes in any other way.
    """
    gates, layers = list(task.gates), task.layers
    if not gates:
        return
    task.gates.eval()
    changes = [packed_changes(gate, layers) for gate in gates]
    before = {a.name: _unchanging(a, a.compose(*terms)) for a, *terms in task.terms()}
    for gate in gates:
        gate.settle(layers)
    task.gates = nn.ModuleList()
    for name, layer in layers.items():
        old, new = before.pop(name), layer.compose(layer.reused, layer.gate)
        if not (torch.equal(new, old) or _only_pruned(layer, old, new, retrains)):
            raise refusal(
                " and ".join(type(gate).__name__ for gate in gates),
                f"{name} would change when the task is frozen, and not by pruning; "
                "finished tasks are intact",
                "let forward apply only masks that settle writes, and return any other "
                "change from task_weights",
            )
        if own := [each[name] for each in changes if name in each]:
            layer.set_changes([*layer.changes, *own])


def check_same(index: int, trained: Tensor, frozen: Tensor) -> None:
    """Compare a task's outputs in training with those of its finished copy."""
    present = trained > ABSENT / 2
    gap, size = ((t.float() * present).abs().max() for t in (frozen - trained, trained))
    if not gap <= _OUTPUT_SHARE * size + _OUTPUT_SLACK:
        raise refusal(
            f"subnetwork {index}",
            f"its outputs would change by {float(gap):.2g} when it is frozen, since "
            "training changed something that is not stored; finished tasks are intact",
            "keep such state in a buffer or a parameter, not in a plain attribute, a "
            "hook or a frozen parameter",
        )


def at_chance(objective: Objective, answers: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Whether outputs fit their own targets no better than other samples' targets."""
    own, other = objective.meter(), objective.meter()
    for output, y in answers:
        own.update(output, y)
        for shift in range(1, min(len(y), _SHIFTS + 1)):
            other.update(output.roll(shift, 0), y)
    count, chance = sum(batches.count(y) for _, y in answers), other.compute()
    if count < _LEAST_SAMPLES or not chance < _ANY_ANSWER_FITS:
        return False
    error = math.sqrt(max(chance * (1 - chance), 0) / count)
    return own.compute() <= chance + _STANDARD_ERRORS * error
