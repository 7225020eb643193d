"""What was decided for each task, and on what evidence."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Vote:
    """GRAPA's decision whether a task reuses an older task's weights in one layer.

    :param cosines: The agreement of their gradients in each epoch of the vote.
    """

    subnetwork: int
    layer: str
    cosines: tuple[float, ...]
    reused: bool


@dataclass(frozen=True)
class Probe:
    """One step of a search: a pruning rate, and the held-out score there.

    :param accuracy: The objective's score, from 0 to 1.
    """

    rate: float
    accuracy: float
    reward: float


@dataclass
class TaskRecord:
    """What the policies decided for one subnetwork. It prints as readable text.

    :param rate: The share of the free weights that the task gave back.
    :param base_accuracy: The held-out score before pruning, if a search measured it.
    :param keep_ratios: After each epoch, the share of each layer that the task saw.
    :param extra_steps: Batches trained outside Avalanche's loop: votes, searches and
        retraining after an early stop.
    """

    subnetwork: int
    label: int
    rate: float | None = None
    base_accuracy: float | None = None
    votes: list[Vote] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    keep_ratios: list[dict[str, float]] = field(default_factory=list)
    extra_steps: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The record as plain data, ready for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> TaskRecord:
        """Undo :meth:`to_dict`."""
        votes = [Vote(**v | {"cosines": tuple(v["cosines"])}) for v in data["votes"]]
        probes = [Probe(**probe) for probe in data["probes"]]
        return replace(cls(**data), votes=votes, probes=probes)

    def __str__(self) -> str:
        lines = [f"Subnetwork {self.subnetwork}, task label {self.label}"]
        for vote in self.votes:
            cosines = " ".join(f"{cosine:+.2f}" for cosine in vote.cosines)
            lines.append(
                f"  {'reuses' if vote.reused else 'hides '} {vote.layer} of "
                f"subnetwork {vote.subnetwork}: cosines {cosines}"
            )
        if self.base_accuracy is not None:
            lines.append(f"  held-out score before pruning {self.base_accuracy:.1%}")
        lines += [
            f"  probe at rate {p.rate:.3f}: score {p.accuracy:.1%}, "
            f"reward {p.reward:+.3f}"
            for p in self.probes
        ]
        if self.rate is not None:
            lines.append(f"  pruning rate {self.rate:.3f}")
        return "\n".join(lines)
