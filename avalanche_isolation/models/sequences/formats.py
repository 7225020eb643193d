"""How prompts, answers and words become tokens, and tokens become answers again."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple
from unicodedata import normalize

import torch
from torch import Tensor

from avalanche_isolation._errors import refusal
from avalanche_isolation.models.backbones import Backbone
from avalanche_isolation.models.sequences.networks import is_causal
from avalanche_isolation.subnets.prompts import IGNORED, Prompts

_ANSWER_LENGTH = 128  # About a paragraph, by default.
_PROMPT_MARK, _ANSWER_MARK = "PROMPTGOESHERE", "ANSWERGOESHERE"
_SEPARATOR = "\n"  # Tells a causal model without a template where its answer begins.


class Encoded(NamedTuple):
    """The token ids of each text, and whether it was cut."""

    ids: list[list[int]]
    cut: list[bool]


def padded(rows: Sequence[Sequence[int]], value: int, left: bool = False) -> Tensor:
    """Make one tensor of rows that differ in length."""
    width = max(map(len, rows))
    filled = [([value] * (width - len(row)), list(row)) for row in rows]
    lists = [pad + row if left else row + pad for pad, row in filled]
    return torch.tensor(lists, dtype=torch.long)


def cut_note(count: int, total: int, what: str, rules: Mapping[str, Any]) -> str:
    """Say that ``count`` inputs or answers were cut."""
    option = "max_answer_length" if what == "answers" else "max_length"
    return (
        f"{count:,} of {total:,} {what} were cut to {rules[option]:,} tokens, "
        f"the {option}"
    )


@dataclass(frozen=True)
class _Format:
    """A tokenizer, with the preprocessing that a benchmark and a model store."""

    tokenizer: Any
    rules: Mapping[str, Any]

    def batch(self, ids: Sequence[Sequence[int]]) -> Prompts:
        """Pad inputs, on the left where an answer is to follow."""
        left = self.rules.get("causal", False)
        return {
            "input_ids": padded(ids, self.tokenizer.pad_token_id, left),
            "attention_mask": padded([[1] * len(row) for row in ids], 0, left),
        }

    def _warn_if_cut(self, encoded: Encoded) -> None:
        if count := sum(encoded.cut):
            note = cut_note(count, len(encoded.cut), "texts", self.rules)
            warnings.warn(note, stacklevel=4)


class PromptFormat(_Format):
    """The prompts and answers of a language model.

    Its rules hold the text ``before`` and ``after`` each prompt, and the ``stop_token``
    of an answer. A chat template is rendered once, since some of them show the date.
    """

    @classmethod
    def of(
        cls,
        backbone: Backbone,
        tokenizer: Any,
        max_length: int | None = None,
        max_answer_length: int | None = None,
    ) -> PromptFormat:
        """Choose the rules for a backbone."""
        causal, limit = is_causal(backbone), backbone.token_limit or 0
        answer = max_answer_length or min(_ANSWER_LENGTH, limit // 2)
        room = limit - answer * causal
        if answer >= limit or (max_length or 0) > room:
            both = "prompt and answer together" if causal else "a prompt or an answer"
            reason = f"{backbone.name} takes {limit:,} tokens for {both}"
            raise refusal("max_length", reason, "lower it, or max_answer_length")
        chat = causal and bool(getattr(tokenizer, "chat_template", None))
        before, after, stop = "", _SEPARATOR * causal, tokenizer.eos_token_id
        if chat:
            before, after, stop = _chat_rules(tokenizer)
        if stop is None:
            reason = "its tokenizer has no token that could end an answer"
            raise refusal(backbone.name, reason, "give the tokenizer an eos_token")
        rules = {
            "tokenizer": backbone.name,
            "max_length": max_length or room,
            "max_answer_length": answer,
            "causal": causal,
            "chat": chat,
            "before": before,
            "after": after,
            "stop_token": stop,
        }
        made = cls(tokenizer, rules)
        if (least := len(made._whole([""])[0])) >= rules["max_length"]:
            reason = f"the model's template alone takes {least} tokens"
            raise refusal("max_length", reason, "give more")
        return made

    def _whole(self, texts: Sequence[str]) -> list[list[int]]:
        before, after, chat = (self.rules[key] for key in ("before", "after", "chat"))
        texts = [before + normalize("NFC", text) + after for text in texts]
        encoded = self.tokenizer(texts, add_special_tokens=not chat, verbose=False)
        return encoded["input_ids"]

    def inputs(self, texts: Sequence[str]) -> Encoded:
        """Tokenise prompts. A long one loses its end, and keeps its template."""
        limit, whole = self.rules["max_length"], self._whole(texts)
        ends = zip(*map(reversed, self._whole(["and", "the"])), strict=False)
        closing = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], ends))
        ids = [
            row[: limit - closing] + row[len(row) - closing :] if row[limit:] else row
            for row in whole
        ]
        return Encoded(ids, [len(row) > limit for row in whole])

    def answers(self, texts: Sequence[str]) -> Encoded:
        """Tokenise answers. One that is cut does not teach the model to stop there."""
        stop, limit = self.rules["stop_token"], self.rules["max_answer_length"]
        whole = self.tokenizer(
            text_target=[normalize("NFC", text) for text in texts],
            add_special_tokens=not self.rules["causal"],
            verbose=False,
        )["input_ids"]
        whole = [row if row[-1:] == [stop] else [*row, stop] for row in whole]
        return Encoded([row[:limit] for row in whole], [len(r) > limit for r in whole])

    def prompts(self, texts: Sequence[str]) -> Prompts:
        """The batch of some prompts. A warning counts those that were cut."""
        self._warn_if_cut(encoded := self.inputs(texts))
        return self.batch(encoded.ids)

    def texts(self, tokens: Tensor) -> list[str]:
        """The text of each generated answer."""
        decoded = self.tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)
        return [text.strip() for text in decoded]


def _chat_rules(tokenizer: Any) -> tuple[str, str, int | None]:
    """The text around a user's message, and the token that ends the assistant's."""

    def rendered(*contents: str) -> str:
        turns = zip(("user", "assistant"), contents, strict=False)
        return tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            tokenize=False,
            add_generation_prompt=len(contents) == 1,
            enable_thinking=False,  # The answers show no reasoning.
        )

    before, _, after = rendered(_PROMPT_MARK).partition(_PROMPT_MARK)
    ending = rendered(_PROMPT_MARK, _ANSWER_MARK).rpartition(_ANSWER_MARK)[2]
    special = {
        i for i, token in tokenizer.added_tokens_decoder.items() if token.special
    }
    ids = tokenizer(ending, add_special_tokens=False)["input_ids"]
    return before, after, next((i for i in ids if i in special), tokenizer.eos_token_id)


def decoding_options(network: Any, rules: Mapping[str, Any] | None) -> dict[str, Any]:
    """The arguments of ``generate`` that end an answer as training did."""
    if "stop_token" not in (rules := rules or {}):
        return {"max_new_tokens": _ANSWER_LENGTH}
    own = network.generation_config.eos_token_id
    ends = {rules["stop_token"], *(own if isinstance(own, list) else [own])} - {None}
    return {"max_new_tokens": rules["max_answer_length"], "eos_token_id": sorted(ends)}


class WordFormat(_Format):
    """Sentences that are split into words. A word's tag lies on its first token."""

    @classmethod
    def of(
        cls, backbone: Backbone, tokenizer: Any, max_length: int | None = None
    ) -> WordFormat:
        """Choose the rules for a backbone."""
        if not tokenizer.is_fast:
            reason = "its tokenizer cannot tell which word a token belongs to"
            raise refusal(backbone.name, reason, "give a model with a tokenizer.json")
        if (max_length or 0) > (limit := backbone.token_limit or 0):
            reason = f"{max_length} is more than {backbone.name} takes"
            raise refusal("max_length", reason, f"give at most {limit}")
        length = max_length or limit
        return cls(
            tokenizer, {"tokenizer": backbone.name, "max_length": length, "words": True}
        )

    def inputs(self, sentences: Sequence[Sequence[str]]) -> tuple[Encoded, list[Any]]:
        """Tokenise sentences, and give for each token any word that it begins."""
        limit = self.rules["max_length"]
        # As running text, so that a word has the tokens that the model knows it by.
        words = [[normalize("NFC", word) for word in each] for each in sentences]
        texts = [" ".join(each) for each in words]
        options = {"max_length": limit, "truncation": True}
        encoded = self.tokenizer(texts, return_offsets_mapping=True, **options)
        whole = self.tokenizer(texts, verbose=False)["input_ids"]
        begun = list(map(_begun_words, words, encoded["offset_mapping"]))
        return Encoded(encoded["input_ids"], [len(r) > limit for r in whole]), begun

    def sentences(self, sentences: Sequence[Sequence[str]]) -> tuple[Prompts, Tensor]:
        """A batch, and the word that each token begins. A warning counts cuts."""
        encoded, begun = self.inputs(sentences)
        self._warn_if_cut(encoded)
        return self.batch(encoded.ids), padded(begun, IGNORED)


def _begun_words(words: Sequence[str], offsets: Sequence[tuple[int, int]]) -> list[int]:
    """For each token, the place of the word that it begins, or else -100."""
    owners = [i for i, word in enumerate(words) for i in [*[i] * len(word), IGNORED]]
    begun, seen = [], set()
    for start, end in offsets:
        word = owners[end - 1] if end > start else IGNORED
        begun.append(IGNORED if word in seen else word)
        seen.add(word)
    return begun
