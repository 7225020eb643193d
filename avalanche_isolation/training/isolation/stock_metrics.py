"""Making Avalanche's own metrics right for an isolated model, or refusing them.

Only the metric objects of one strategy are changed, and no class of Avalanche's.

- Accuracy, class accuracy, AMCA and label counts are unchanged. A stream without task
  labels counts as task 0.
- In the loss, a sample whose subnetwork lacks its class counts as 9.21, which is the
  cross-entropy at a probability of 1 in 10,000.
- Top-k accuracy, cumulative accuracy and confusion matrices work on heads of any width.
  A class that the subnetwork lacks is a miss, and tasks that share a class id share its
  row. Mean scores leave such samples out.
- Forgetting and backward transfer are NaN if an experience was not evaluated before the
  next was trained.
- Forward transfer is refused unless ``eval_every`` is 0 or more. Under a new task label
  it measures an untrained head.
- ``accuracy_matrix_metrics`` has a row for each call of ``train``, so an evaluation
  before the first is refused. Our ``AccuracyMatrix`` has neither limit.
- MAC counts the subnetwork that answers a batch's first sample, with its pruned weights
  and without the router.
- ``WeightCheckpoint`` holds a pickle of the whole ``IsolatedModel``.
- Time and memory metrics are unchanged. An epoch's figure leaves out votes and
  searches.
- Detection metrics are refused. So are sample images, unless each sample is an image, a
  class and a task label.

Under regression, multi-label and segmentation, every metric that needs a class for each
sample is refused, and the default evaluator reports ``R2``, ``F1`` or ``mIoU``. A
stream's score is then the mean over its experiences, weighted by their samples.

``strategy.save`` stores what these metrics remember of earlier experiences. If a loaded
model comes without that history, you get a warning, values that need it are NaN, and
AMCA starts again.

Baselines get the same default evaluator and the same refusals under those three
objectives. Otherwise their metrics are Avalanche's own, and their files hold no history
of them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avalanche_isolation._errors import raise_any
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.store.copies import build_copy
from avalanche_isolation.training.stock import history, metrics


class _CountedModule(nn.Module):
    """Shows Avalanche the layers of ``module``, and runs them by ``run``."""

    def __init__(self, module: nn.Module, run: Callable[[Any], Any]):
        super().__init__()
        self.module, self.forward = module, run


@torch.no_grad()
def _update_mac(metric: Any, strategy: SupervisedTemplate) -> None:
    """Count on the subnetwork that answered the batch's first sample.

    Where several answered together, it is the one that the router ranks first.
    """
    model = strategy.model
    forward = getattr(strategy._criterion, "task_forward", None)
    if forward is None or not (answers := forward.answers):
        type(metric).update(metric, strategy)
        return
    active, sample = forward.engine.active, batches.select(strategy.mb_x, slice(1))
    first = next(a for a in answers if a.rows is None or a.rows[0] == 0)
    if first.learns and active is not None:
        caller = _CountedModule(active.module, active.evaluate)
    else:  # Masks do not change the count, so the ledger's own values will do.
        store, index = model.predictor.store, first.subnetwork
        if index is None and first.classes is not None:
            index = int(model.route(sample))
        copy = build_copy(store, index, store.ledger.values, alone=True)
        extra = store.layout.calling.arguments
        caller = _CountedModule(copy, partial(batches.call, copy, extra=extra))
    with seeded("dropout"):  # Some networks keep it on in evaluation.
        metric._metric.update(caller, sample)


def prepare(strategy: SupervisedTemplate, evaluating: bool = False) -> None:
    """Called before training and before each evaluation.

    :raises IsolationError: With every metric that cannot give a meaningful value.
    """
    metrics.suit_objective(strategy, strategy.model.objective)
    metrics.mend(strategy, _update_mac)
    history.start_history(strategy, strategy.model.engine.store)
    raise_any(dict.fromkeys(metrics.strategy_problems(strategy, evaluating)))


def before_experience(strategy: SupervisedTemplate) -> None:
    """Called before each training experience."""
    raise_any(dict.fromkeys(metrics.experience_problems(strategy)))
    history.close_experience(strategy)
