"""AdaptCL: our default, the paper's text, and the authors' released code."""

from __future__ import annotations

from typing import Any, Literal

import torch

from avalanche_isolation._errors import refusal
from avalanche_isolation.allocation import thresholds
from avalanche_isolation.allocation.scheduled_thresholds import SmallAdditions
from avalanche_isolation.reuse import ReuseAll
from avalanche_isolation.subnets import Gate, Trial
from avalanche_isolation.subnets.store.sharing import OneView
from avalanche_isolation.training.isolation.plugin import IsolationPlugin
from avalanche_isolation.training.isolation.strategy import IsolatingStrategy

# `alpha="auto"` is this over samples times epochs. The paper's examples have 3 to 14.
_AUTO_ALPHA = 10
# Adam and its kin move a threshold as fast as the weights that it should let grow. So
# under them thresholds learn more slowly, and "auto" pushes harder.
_ADAPTIVE_LR_FACTOR, _ADAPTIVE_AUTO_ALPHA = 0.1, 60


class _ByRow(thresholds.ThresholdPolicy, stored_name="Thresholds"):
    scheduled = False

    def gate(self, trial: Trial) -> Gate:
        if self.scheduled:
            return SmallAdditions(trial)
        gate = thresholds.RowThresholds(trial, self.alpha_for(trial, _AUTO_ALPHA))
        if not isinstance(gate.optimizer, torch.optim.SGD):
            gate.alpha = self.alpha_for(trial, _ADAPTIVE_AUTO_ALPHA)
            gate.lr_factor = _ADAPTIVE_LR_FACTOR
        return gate

    def state_dict(self) -> dict[str, Any]:
        return {"scheduled": True} if self.scheduled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduled = "scheduled" in state


class _ByLayer(thresholds.ThresholdPolicy, stored_name="RisingThresholds"):
    def gate(self, trial: Trial) -> Gate:
        return thresholds.LayerThresholds(trial, self.alpha_for(trial, _AUTO_ALPHA))


class AdaptCLPlugin(IsolationPlugin):
    """:class:`AdaptCL` as a plugin, with the same options."""

    def __init__(
        self,
        *,
        variant: Literal["auto", "paper", "released"] = "auto",
        alpha: float | Literal["auto"] = "auto",
        batch_statistics: bool = False,
        shared_head: bool = True,
    ):
        if variant not in ("auto", "paper", "released"):
            remedy = 'give "auto", "paper" or "released"'
            raise refusal("variant", f"{variant!r} is not known", remedy)
        by_row = _ByRow(alpha)
        # With a head for each task, the schedule can lose most of the first task.
        by_row.scheduled = variant == alpha == "auto" and bool(shared_head)
        allocation = _ByLayer(alpha) if variant == "released" else by_row
        allocation.sharing = OneView(
            shared_head=bool(shared_head), batch_statistics=bool(batch_statistics)
        )
        super().__init__(reuse=ReuseAll(), allocation=allocation)


class AdaptCL(IsolatingStrategy, plugin=AdaptCLPlugin):
    r"""Trainable pruning thresholds, with one view of all weights for every domain.

    It needs no task label, and it forgets: frozen weights stay exact, but later ones
    add to every output. :class:`RoutedAdaptCL` does not.

    With a threshold :math:`t` for each output row, we read the paper's mask as the step
    :math:`S(|W| - t)`. The step's surrogate derivative is :math:`2 - 4|x|` up to
    :math:`|x| = 0.4`, then 0.4 up to 1, and 0 beyond. We read equation 7 as a plain
    union, and equation 8 with the complement of the frozen mask.

    In the variant ``"paper"``, pruned weights are zeroed when a domain ends, and not at
    every step. The thresholds use your optimizer's class, without weight decay. Under
    Adam they would outrun the weights that start at 0, so under any optimizer but SGD
    they get a tenth of the learning rate.

    In the variant ``"released"``, free weights at or below their layer's threshold are
    set to 0 at every step, and still get their gradient. The threshold returns to 0
    whenever the layer has 1% of its weights left or less. Unlike the authors' code,
    ours never zeroes a frozen weight or carries momentum into the next domain, and its
    thresholds always use SGD.

    :param variant: ``"auto"`` raises the thresholds until domain ``i`` keeps
        ``1 / (i + 3)`` of each layer's free weights, and holds the weights of later
        domains small. ``"paper"`` raises them by the sparsity loss alone, as the
        paper's text says. ``"released"`` raises one for each layer at a fixed pace, as
        the authors' code does. A restored run goes on with the variant that it had.
    :param alpha: The weight of the sparsity loss :math:`\sum e^{-t}`. A number turns
        the variant ``"auto"``, which has no such loss, into ``"paper"``. ``"auto"`` is
        10 divided by the experience's samples times its epochs, or six times that for
        ``"paper"`` under any optimizer but SGD.
    :param batch_statistics: Normalise each batch by its own statistics in evaluation
        too, as the authors' code does. A prediction then depends on its batch.
    :param shared_head: One head, pruned and frozen like any layer, as in the paper.
        ``False`` gives each task its own, for streams with task labels, and turns the
        variant ``"auto"`` into ``"paper"``.
    """
