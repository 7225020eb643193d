"""What reuse and allocation policies have in common."""

from __future__ import annotations

from typing import Any, ClassVar

from avalanche_isolation.subnets.active.gates import Gate
from avalanche_isolation.subnets.active.trial import Trial


class Policy:
    """One decision of an isolation method. Every call runs on its own random stream.

    :cvar holds_out: Keep a tenth of the experience out of training until it is pruned,
        for :meth:`Trial.score`.
    :cvar stored_name: What a saved run calls the policy. It is the class's own name,
        unless you write ``class Mine(ReusePolicy, stored_name="my name")``.
    """

    holds_out = False
    stored_name: ClassVar[str]

    def __init_subclass__(cls, stored_name: str | None = None, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        cls.stored_name = stored_name or cls.__name__

    def gate(self, trial: Trial) -> Gate | None:
        """Return a :class:`Gate` that acts while the task trains, or ``None``."""
        return None

    def finish(self, trial: Trial) -> None:
        """Called after the task's last step. Remember here what later tasks need."""

    def state_dict(self) -> dict[str, Any]:
        """What the policy carries from task to task, as plain data and tensors.

        Later calls must not change what this returned: it also undoes a failed
        experience.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that :meth:`state_dict` returned."""
