"""Answering prompts: each is routed once, and then decoded by its task's own copy."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import Problem, raise_any, refusal
from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.routing import Network
from avalanche_isolation.subnets import batches, prompts
from avalanche_isolation.subnets.prompts import Prompts

#: In place of a subnetwork's id, for a prompt that the untouched base answers.
BASE = -1
_ONE_ANSWER = {"num_return_sequences": 1, "return_dict_in_generate": False}


def _problems(
    predictor: Predictor, base_if_unknown: bool, options: Mapping[str, Any]
) -> list[Problem]:
    remedy = "leave it out, or call generate on model.export(task)"
    found = [
        Problem(name, "each prompt gets one row of tokens", remedy)
        for name, usual in _ONE_ANSWER.items()
        if options.get(name, usual) != usual
    ]
    if base_if_unknown and not predictor.store.sharing.independent:
        reason = "this method trains the network, so it has no untouched base"
        found.append(Problem("base_if_unknown", reason, "use Graft or LoRA"))
    return found


def chosen_subnetworks(
    predictor: Predictor, x: Any, task: Any = None, base_if_unknown: bool = False
) -> Tensor:
    """The id of the subnetwork that answers each sample, or :data:`BASE`.

    :param task: One id for all, or one for each. Without it the router chooses.
    """
    among, count = predictor.among(), batches.count(x)
    if not among:
        raise refusal("model", "it holds no task", "train an experience first")
    if task is not None:
        ids = torch.as_tensor(task).cpu()
        if ids.is_floating_point() or ids.shape not in ((), (count,)):
            reason = f"{count} inputs came with {batches.describe(ids)}"
            raise refusal("task", reason, "give one id, or one for each input")
        for index in ids.unique().tolist():
            predictor.store.get(index)
        chosen = ids.expand(count)
    elif len(among) == 1:
        chosen = torch.tensor(among).expand(count)
    else:
        chosen = torch.tensor(among)[predictor.scores(x, among).argmax(1).cpu()]
    if base_if_unknown:
        unknown = predictor.familiarity(x, among).amax(1).cpu() < 0
        chosen = chosen.masked_fill(unknown, BASE)
    return chosen


def _using(predictor: Predictor, index: int) -> AbstractContextManager[nn.Module]:
    if index == BASE:
        return nullcontext(Network(predictor.store).base()[0])
    return predictor.using(index)


def generate(
    predictor: Predictor,
    x: Prompts,
    task: Any = None,
    base_if_unknown: bool = False,
    **options: Any,
) -> Tensor:
    """The tokens that answer a batch of any size, without the prompts.

    :param options: Those of the network's own ``generate``.
    """
    raise_any(_problems(predictor, base_if_unknown, options))
    device = next(iter(predictor.store.ledger.values.values())).device
    x = batches.move(x, device)
    chosen = chosen_subnetworks(predictor, x, task, base_if_unknown)
    return decoded(predictor, x, chosen, **options)


def decoded(predictor: Predictor, x: Prompts, chosen: Tensor, **options: Any) -> Tensor:
    """The tokens that answer each prompt, from the subnetwork ``chosen`` for it."""
    parts, rows, device = [], [], x["input_ids"].device
    for index in chosen.unique().tolist():
        rows.append((chosen == index).nonzero()[:, 0].to(device))
        with _using(predictor, index) as network:
            parts.append(
                prompts.decode(network, batches.select(x, rows[-1]), **options)
            )
    pad = prompts.padding_token(predictor.store.skeleton, options)
    return prompts.in_order(parts, rows, pad)
