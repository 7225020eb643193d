"""Whether samples belong to tasks that are finished already."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from avalanche_isolation.engine.online.window import Window
from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets import batches

_FAMILIAR = 0.4  # Five in six of a task's own samples are more familiar than this.
_ENOUGH = 0.5  # The share of familiar samples at which a finished task has returned.
_WORSE = 0.25  # A task that scores so much below its usual score has met new labels.


class Recognition(NamedTuple):
    """The share of samples that finished tasks know, and the task if that is enough."""

    share: float
    subnetwork: int | None


@torch.no_grad()
def recognise(
    predictor: Predictor,
    label: int,
    samples: Window,
    scores: Mapping[int, float],
) -> Recognition:
    """Look for samples among the tasks of their label that ``predictor`` has.

    :param scores: The score that each subnetwork had on its own samples, if known.
    """
    objective = predictor.objective
    among = predictor.among(label)
    if not among or not isinstance(predictor.router, ClassStatistics):
        return Recognition(0.0, None)
    taken = []
    for x, y in samples.batches(len(samples)):
        reader, _ = predictor.reader_for(x, among)
        familiarity = predictor.familiarity(x, among).cpu()
        if (classes := objective.classes(y)) is not None and reader.classes:
            has = [
                torch.isin(classes.cpu(), torch.tensor(own)) for own in reader.classes
            ]
            familiarity = familiarity.where(torch.stack(has, 1), 0)
        best, places = familiarity.max(1)
        taken.append((x, y, places.where(best > _FAMILIAR, -1)))
    known = torch.cat([places[places >= 0] for *_, places in taken])
    if (share := len(known) / len(samples)) < _ENOUGH:
        return Recognition(share, None)
    place, meter = int(known.mode().values), objective.meter()
    for x, y, places in taken:
        if (rows := (places == place).to(y.device)).any():
            output = predictor.run(among[place], batches.select(x, rows))
            meter.update(batches.main_output(output), y[rows])
    chance = objective.chance(len(predictor.store.get(among[place]).classes))
    usual = scores.get(among[place], (1 + chance) / 2)
    # A task that scores little better than chance must not accept any answers.
    same = meter.compute() >= max(usual - _WORSE, (usual + chance) / 2)
    return Recognition(share, among[place]) if same else Recognition(0.0, None)
