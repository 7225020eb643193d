"""Objectives with a target for each token: generation and tagging."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import Problem, refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.heads import ABSENT
from avalanche_isolation.subnets.objectives.base import Criterion, Tallied, unsuitable
from avalanche_isolation.subnets.objectives.classes import on_columns
from avalanche_isolation.subnets.prompts import IGNORED, can_generate, is_causal

_FROM_A_TABLE = (
    "make the stream with heterogeneous_benchmark, from this model as backbone="
)


class _PerToken(Tallied):
    per_token = targets_are_class_ids = True
    padding = ABSENT
    axis = -1

    def criterion(self) -> Criterion:
        return nn.CrossEntropyLoss(ignore_index=IGNORED)

    def targets(self, y: Tensor) -> Tensor:
        if y.dim() != 2 or y.is_floating_point():
            raise unsuitable(y, type(self).__name__.lower(), _FROM_A_TABLE)
        return y.long()

    def narrow(
        self, criterion: Any, output: Any, y: Tensor, outputs: tuple[int, ...]
    ) -> tuple[Any, Any, Tensor]:
        logits = batches.main_output(output)
        if logits.shape[:-1] != y.shape:
            reason = f"it gives logits of {batches.describe(logits)}, and none a token"
            remedy = "give a model that has an output for each target"
            raise refusal("model", reason, remedy)
        return criterion, logits.flatten(0, 1).float(), y.flatten()


@dataclass(frozen=True)
class Generation(_PerToken):
    """A language model of transformers answers a prompt with a text.

    Targets are the answer's token ids, padded with -100, and the loss counts only
    those. The score is the share of them that the model predicts from the true tokens
    before. Studies score whole generated answers, by ROUGE-L and exact match.
    """

    metric = "token accuracy"
    generates = True
    # A sample has logits over the whole vocabulary for each token of its answer.
    reading_batch, checked_samples = 1, 32

    def network_problems(self, network: nn.Module) -> list[Problem]:
        reason = f"a {type(network).__name__} cannot generate"
        remedy = "load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        return [] if can_generate(network) else [Problem("model", reason, remedy)]

    def batch_problems(self, network: nn.Module, x: Inputs) -> list[Problem]:
        causal = is_causal(network)
        needed = {"logits_to_keep"} if causal else {"labels", "decoder_input_ids"}
        if isinstance(x, Mapping) and needed & x.keys():
            return []
        kind = "a causal" if causal else "an encoder-decoder"
        reason = f"they do not hold prompts with their answers for {kind} model"
        return [Problem("inputs", reason, _FROM_A_TABLE)]

    def _tally(self, output: Tensor, y: Tensor) -> Tensor:
        return torch.stack([(output.argmax(-1) == y).sum(), (y != IGNORED).sum()])

    def _summarise(self, total: Tensor) -> Tensor:
        return total[0] / total[1]


def _entities(tags: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """For each word, the kind and the length of the entity that begins there, or 0.

    :param first: The words that begin a sentence.
    """
    kinds = (tags + 1) // 2
    begins = first | (tags % 2 == 1) | (kinds != kinds.roll(1))
    spans = begins.cumsum(0) - 1
    lengths = torch.zeros_like(tags).index_add(0, spans, torch.ones_like(tags))
    return kinds * begins, lengths[spans]


@dataclass(frozen=True)
class Tagging(_PerToken):
    """One tag for each word. The score is F1 over whole entities, as in CoNLL.

    Targets have a tag at each word's first token, and -100 elsewhere. Tag 0 is outside
    any entity. Tag ``2k - 1`` begins an entity of kind ``k``, and ``2k`` continues it.
    """

    metric = "entity F1"

    def network_problems(self, network: nn.Module) -> list[Problem]:
        reason = f"a {type(network).__name__} gives words, and no tags"
        remedy = "load it with AutoModelForTokenClassification"
        return [Problem("model", reason, remedy)] if can_generate(network) else []

    def outputs(self, targets: Iterable[Tensor]) -> Sequence[int]:
        return sorted({0, *(tag for y in targets for tag in y[y > 0].tolist())})

    def narrow(
        self, criterion: Any, output: Any, y: Tensor, outputs: tuple[int, ...]
    ) -> tuple[Any, Any, Tensor]:
        flat = super().narrow(criterion, output, y, outputs)
        return on_columns(*flat, outputs, IGNORED)

    def _tally(self, output: Tensor, y: Tensor) -> Tensor:
        words = y != IGNORED
        first = (words.cumsum(1) == 1)[words]
        true, true_lengths = _entities(y[words], first)
        said, said_lengths = _entities(output.argmax(-1)[words], first)
        found = (true > 0) & (true == said) & (true_lengths == said_lengths)
        return torch.stack([found.sum(), (true > 0).sum() + (said > 0).sum()])

    def _summarise(self, total: Tensor) -> Tensor:
        return (2 * total[0] / total[1]).nan_to_num(1)
