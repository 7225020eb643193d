"""Features of a prompt, from the first layers of a frozen language model."""

from __future__ import annotations

import threading
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation.routing.base import Network
from avalanche_isolation.subnets import prompts
from avalanche_isolation.subnets.batches import Inputs

# Among the normalisation layers that read the prompt. On SuperNI's validation rows,
# t5-small's first third routes as well as all of its encoder.
_DEPTHS = (1 / 6, 1 / 4, 1 / 3)
# The mean of a long text lies near every task's, so it would seem familiar to all.
# Features grow with this power of the length, the best of 0 to 3/4 on the same rows.
_LENGTH_POWER = 0.25
_RUNNING = threading.RLock()  # The hooks of a copy write to one place.


class _AllRead(Exception):
    """Ends a pass after the last layer that is read."""


def _prompt_reader(model: Any) -> nn.Module:
    return model.base_model if prompts.is_causal(model) else model.get_encoder()


@torch.no_grad()
def find_prompt_taps(network: Network, x: Inputs) -> list[dict[str, Any]]:
    """Choose the layers to read."""
    model, _ = network.base()
    prompt, paths = prompts.prompts_of(x), dict[str, None]()

    def note(path: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if (
            isinstance(output, Tensor)
            and output.shape[:-1] == prompt["input_ids"].shape
        ):
            paths[path] = None

    for path, layer in model.named_modules():
        if "Norm" in type(layer).__name__:
            layer.register_forward_hook(partial(note, path))
    _prompt_reader(model)(**prompt)
    norms = list(paths)
    chosen = [norms[round(depth * (len(norms) - 1))] for depth in _DEPTHS if norms]
    return [
        {"path": path, "input": False, "prompt": True} for path in dict.fromkeys(chosen)
    ]


class PromptFeatures(nn.Module):
    """Each tapped layer's mean over a prompt's tokens. No answer is ever read."""

    is_network = True

    def __init__(self, network: Network, taps: list[dict[str, Any]]):
        super().__init__()
        model, _ = network.base()
        self.frozen, self.count = _prompt_reader(model), len(taps)
        self._tapped: list[Tensor] = []
        for tap in taps:
            model.get_submodule(tap["path"]).register_forward_hook(self._tap)

    def _tap(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self._tapped.append(output)
        if len(self._tapped) == self.count:
            raise _AllRead

    def _features(self, group: prompts.Prompts) -> Tensor:
        with _RUNNING:
            self._tapped = []
            with suppress(_AllRead):
                self.frozen(**group)
            tapped, self._tapped = self._tapped, []
        mask = group["attention_mask"].float()
        means = [F.normalize((each * mask[..., None]).sum(1)) for each in tapped]
        return torch.cat(means, 1) * mask.sum(1, keepdim=True) ** _LENGTH_POWER

    def forward(self, x: Inputs) -> Tensor:
        rows, groups = zip(
            *prompts.by_length(prompts.prompts_of(x), False), strict=True
        )
        return torch.cat(list(map(self._features, groups)))[torch.cat(rows).argsort()]
