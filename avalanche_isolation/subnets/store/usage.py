"""What a model holds: per task, and in bytes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from avalanche_isolation._text_table import text_table
from avalanche_isolation.subnets.batches import tensors_in
from avalanche_isolation.subnets.store.ledger import BASE, FREE
from avalanche_isolation.subnets.store.subnetwork import Subnetwork
from avalanche_isolation.subnets.store.tasks import TaskStore
from avalanche_isolation.subnets.weights import pack_bits, unpack_bits


@dataclass(frozen=True)
class TaskUsage:
    """How many weights one subnetwork owns, reuses and holds privately."""

    subnetwork: int
    label: int
    owned: int
    reused: int
    private: int
    owned_by_layer: dict[str, int]


@dataclass(frozen=True, repr=False)
class Usage:
    """The size of a model. It prints as a table.

    :param used_fraction: The owned share of the shared weights. Private copies of
        shared layers count as owned, as they do against a budget.
    :param used_params: Owned weights, private state and the user's frozen parameters.
    :param stored_bytes: The tensors of the saved model apart from the router: the
        whole ledger (free entries too), masks, task weights, and private and
        initial state.
    :param router_bytes: The router's tensors, and the statistics of tasks that grow.
    :param layer_sizes: The number of weights in each shared tensor.
    """

    used_fraction: float
    used_params: int
    stored_bytes: int
    router_bytes: int
    layer_sizes: dict[str, int]
    tasks: tuple[TaskUsage, ...]

    def to_dict(self) -> dict[str, Any]:
        """The usage as plain data, ready for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Usage:
        """Undo :meth:`to_dict`."""
        return replace(cls(**data), tasks=tuple(TaskUsage(**t) for t in data["tasks"]))

    def __repr__(self) -> str:
        size = sum(self.layer_sizes.values())
        rows = [("subnetwork", "label", "owned", "share", "reused", "private")]
        rows += [
            (
                str(task.subnetwork),
                str(task.label),
                f"{task.owned:,}",
                f"{task.owned / max(size, 1):.1%}",
                f"{task.reused:,}",
                f"{task.private:,}",
            )
            for task in self.tasks
        ]
        return "\n".join(
            [
                *text_table(rows, right=range(len(rows[0]))),
                f"used: {self.used_fraction:.1%} of {size:,} shared weights",
                f"stored: {self.stored_bytes:,} bytes, with masks and private state",
                f"router: {self.router_bytes:,} bytes",
            ]
        )


@dataclass(frozen=True)
class Released:
    """What forgetting a subnetwork frees.

    :param weights: Shared weights that become free.
    :param private: Numbers of private state that are dropped.
    :param retained: Its weights that stay, because other subnetworks reuse them.
    :param reused_by: How many of those each other subnetwork reuses.
    """

    subnetwork: int
    weights: int
    private: int
    retained: int
    reused_by: dict[int, int]

    def __str__(self) -> str:
        text = (
            f"Forgetting subnetwork {self.subnetwork} frees {self.weights:,} shared "
            f"weights and drops {self.private:,} private numbers."
        )
        if self.retained:
            users = ", ".join(f"{i} ({n:,})" for i, n in self.reused_by.items())
            text += f" {self.retained:,} weights stay, reused by subnetwork {users}."
        return text


def _own_tensors(subnetwork: Subnetwork) -> list[Tensor]:
    changes = [c.stored for chain in subnetwork.changes.values() for c in chain]
    return [*subnetwork.private.values(), *tensors_in(changes)]


def _numbers(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def retained_masks(store: TaskStore) -> dict[int, dict[str, Tensor]]:
    """Packed masks of the weights that forgotten subnetworks still own."""
    masks: dict[int, dict[str, Tensor]] = {}
    if len(store.subnetworks) < store.next_id:
        for name, owner in store.ledger.owners.items():
            for index in {*owner.unique().tolist()} - {FREE, BASE, *store.subnetworks}:
                masks.setdefault(index, {})[name] = pack_bits(owner == index)
    return masks


def measure(store: TaskStore) -> Usage:
    """Count what ``store`` holds."""
    subnetworks = store.subnetworks.values()
    sizes = {name: values.numel() for name, values in store.ledger.values.items()}
    tasks = tuple(
        TaskUsage(
            index,
            s.label,
            sum(s.owned.values()),
            s.reused,
            _numbers(_own_tensors(s)),
            {name: s.owned.get(name, 0) for name in sizes},
        )
        for index, s in store.subnetworks.items()
    )
    masks = [*(s.masks for s in subnetworks), *retained_masks(store).values()]
    stored = [
        *store.ledger.values.values(),
        *store.initial.values(),
        *(mask for by_layer in masks for mask in by_layer.values()),
        *(tensor for s in subnetworks for tensor in _own_tensors(s)),
    ]
    frozen = _numbers(store.initial[name] for name in store.layout.frozen)
    return Usage(
        used_fraction=store.used / max(store.ledger.size, 1),
        used_params=store.ledger.owned + frozen + sum(task.private for task in tasks),
        stored_bytes=sum(tensor.nbytes for tensor in stored),
        router_bytes=sum(
            t.nbytes for t in tensors_in([(s.route, s.growth) for s in subnetworks])
        ),
        layer_sizes=sizes,
        tasks=tasks,
    )


def task_bytes(store: TaskStore) -> list[int]:
    """The bytes that each subnetwork adds: owned weights, masks, tensors and route."""
    sizes = []
    for own in store.subnetworks.values():
        tensors = [*_own_tensors(own), *tensors_in([own.masks, own.route, own.growth])]
        owned = sum(n * store.ledger.values[k].itemsize for k, n in own.owned.items())
        sizes.append(owned + sum(tensor.nbytes for tensor in tensors))
    return sizes


def released(before: TaskStore, after: TaskStore, index: int) -> Released:
    """Describe the step from ``before`` to ``after``, which lacks ``index``."""
    kept = {name: owner == index for name, owner in after.ledger.owners.items()}
    packed = {name: pack_bits(mask) for name, mask in kept.items()}
    counts = {
        other: sum(
            int(unpack_bits(mask & packed[name], kept[name]).sum())
            for name, mask in subnetwork.masks.items()
        )
        for other, subnetwork in after.subnetworks.items()
    }
    return Released(
        index,
        weights=before.ledger.owned - after.ledger.owned,
        private=_numbers(_own_tensors(before.subnetworks[index])),
        retained=sum(int(mask.sum()) for mask in kept.values()),
        reused_by={other: count for other, count in counts.items() if count},
    )
