"""Fitting an experience's route, and warning when it cannot be told from another."""

from __future__ import annotations

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from avalanche_isolation.subnets.bank import Bank
from avalanche_isolation.subnets.features import InputKind, make_features
from avalanche_isolation.subnets.routing import Route, Router, feature_blocks, fit_route
from avalanche_isolation.subnets.views import Views
from avalanche_isolation.training.plugins.data import Samples
from avalanche_isolation.training.ranks import Ranks

_FIT_SAMPLES = 6000
_CHECK_SAMPLES = 256
_RIVALS = 16  # Only the newest are checked, so that a task's time does not grow.
_CONFUSED = 0.3  # Two equal distributions each take about half of the samples.


def with_route(bank: Bank, index: int, samples: Samples, ranks: Ranks) -> Bank:
    """Give subnetwork ``index`` a route, fitted to its own experience alone."""
    features, parts, inputs = None, [], []
    targets: list[Tensor] = []
    for x, y in samples.first(_FIT_SAMPLES):
        kind = InputKind.of(x)
        features = features or make_features(kind).to(x.device)
        parts.append(feature_blocks(features, x))
        if sum(map(len, targets)) < _CHECK_SAMPLES:
            inputs.append(x)
        targets.append(y)
    blocks, y = (
        [torch.cat(block) for block in zip(*parts, strict=True)],
        torch.cat(targets),
    )
    route = ranks.agreed(fit_route(kind, blocks, y))
    subnetwork = replace(bank.subnetworks[index], route=route)
    bank = replace(bank, subnetworks={**bank.subnetworks, index: subnetwork})
    count = min(_CHECK_SAMPLES, len(y) // 4)
    if len(bank.subnetworks) > 1 and count >= 16:
        unbiased = fit_route(kind, [block[count:] for block in blocks], y[count:])
        _check(bank, unbiased, [block[:count] for block in blocks], inputs, y[:count])
    return bank


@torch.no_grad()
def _check(
    bank: Bank, route: Route, blocks: list[Tensor], inputs: list[Tensor], y: Tensor
) -> None:
    """Warn if an older subnetwork takes many samples and answers them worse.

    ``route`` has not seen the samples. A task that merely comes back is no fault.
    """
    *older, index = list(bank.subnetworks)[-_RIVALS - 1 :]
    routes = [bank.subnetworks[i].route or route for i in older]
    with torch.autocast(y.device.type, enabled=False):
        scores = Router([*routes, route]).to(y.device).score(blocks)
    shares = (scores[:, :-1] > scores[:, -1:]).float().mean(0)
    rival, share = older[int(shares.argmax())], float(shares.max())
    if share < _CONFUSED:
        return
    views = Views(bank)

    def accuracy(which: int) -> float:
        answers = torch.cat([views.run(which, x).argmax(1) for x in inputs])
        return float((answers[: len(y)] == y).float().mean())

    if accuracy(rival) < 0.7 * accuracy(index):
        warnings.warn(
            f"The inputs of subnetwork {index} look like those of subnetwork {rival}, "
            f"which would take {share:.0%} of them and answers them differently. "
            "Routing cannot tell the two apart: predict with task labels.",
            stacklevel=2,
        )
