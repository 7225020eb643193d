"""Tokenising texts once, and padding each batch to its longest text."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from .._errors import refusal
from .._files import readable
from ..models.backbones import load_tokenizer

_MASK = "attention_mask"
_MAX_LENGTH = 128  # For a tokenizer that states no limit, or one past MOST_TOKENS.
_CHUNK = 256  # So many texts are padded together, before their padding is dropped.
MOST_TOKENS = 1_000_000
#: The fields of a ``Backbone`` that say how a text is prepared, and their stored keys.
TEXT_RULES = ("prompt", "lowercase", "padding_side")


@dataclass(frozen=True, eq=False)
class Tokens:
    """A tokenizer's outputs for some texts, from which batches are cut.

    :param arrays: Those in ``padding`` hold the texts' tokens end to end, so one
        long text costs the others nothing. The rest have a row for each text.
    :param bounds: Where each text starts there, and where the last one ends.
    :param altered: Which texts were cut.
    :param padding: The value with which the tokenizer pads each output.
    :param left: It pads before the text.
    """

    arrays: dict[str, np.ndarray]
    bounds: np.ndarray
    altered: np.ndarray
    padding: dict[str, Any]
    left: bool = False

    def render(self, rows: Any) -> tuple[dict[str, Tensor], None]:
        """Gather a batch, padded to its longest text."""
        rows = np.asarray(rows)
        starts, ends = self.bounds[rows, None], self.bounds[rows + 1, None]
        width = (ends - starts).max(initial=1)
        places = (ends - width if self.left else starts) + np.arange(width)
        real = (starts <= places) & (places < ends)
        batch = {}
        for key, array in self.arrays.items():
            if key not in self.padding:
                batch[key] = array.take(rows, axis=0)
                continue
            shape = (*real.shape, *array.shape[1:])
            batch[key] = np.full(shape, self.padding[key], array.dtype)
            batch[key][real] = array[places[real]]
        return {key: torch.from_numpy(part) for key, part in batch.items()}, None

    def join(self, texts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Make a batch of single texts, which may differ in length."""
        batch = {}
        for key in texts[0]:
            parts = [text[key] for text in texts]
            if len({part.shape for part in parts}) == 1:
                batch[key] = torch.stack(parts)
                continue
            flipped = [part.flip(0) for part in parts] if self.left else parts
            value = self.padding.get(key, 0)
            padded = torch.nn.utils.rnn.pad_sequence(flipped, True, value)
            batch[key] = padded.flip(1) if self.left else padded
        return batch

    def plain(self) -> Tokens:
        """Return these tokens: texts are not augmented."""
        return self


@dataclass(frozen=True)
class Tokenizer:
    """A user's tokenizer, with what a benchmark records of it.

    :param rules: Those of :data:`TEXT_RULES` that the model has.
    """

    name: str
    call: Any
    max_length: int
    rules: Mapping[str, Any]

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What a benchmark records of it."""
        described = {"tokenizer": self.name, "max_length": self.max_length}
        named = getattr(self.call, "name_or_path", None)
        return {**described, **self.rules} | ({} if named else {"by_name": False})

    def tokens(self, place: str, texts: list[str]) -> Tokens:
        """Tokenise the texts, and keep the first ``max_length`` tokens of each."""
        # Many tokenizers read an accent that is a character of its own as another word.
        texts = [self.rules.get("prompt", "") + normalize("NFC", x) for x in texts]
        texts = list(map(str.lower, texts)) if self.rules.get("lowercase") else texts
        try:
            if not hasattr(self.call, "padding_side"):  # Not one of Hugging Face's.
                return _unpadded(_arrays(self.call, texts), self.max_length)
            starts = range(0, len(texts), _CHUNK)
            return _joined([self._encoded(texts[at : at + _CHUNK]) for at in starts])
        except Exception as error:  # The user's own code may raise anything.
            reason = f"fails on {place} ({type(error).__name__}: {error})"
            remedy = (
                "give a Hugging Face tokenizer with a pad_token, or a function from a "
                "list of texts to a dict of padded tensors"
            )
            raise refusal("tokenizer", reason, remedy) from error

    def _encoded(self, texts: list[str]) -> Tokens:
        """Let the tokenizer cut the texts, since it keeps their closing tokens."""
        call, limit = self.call, self.max_length
        options = {"padding": True, "truncation": True, "return_attention_mask": True}
        arrays = _arrays(call, texts, max_length=limit, return_tensors="np", **options)
        tokens = _unpadded(arrays, limit)
        if len(full := np.flatnonzero(np.diff(tokens.bounds) == limit)):
            longer = call([texts[i] for i in full], max_length=limit + 1, **options)
            tokens.altered[full] = np.sum(longer[_MASK], axis=1) > limit
        values = {"input_ids": call.pad_token_id}
        values["token_type_ids"] = call.pad_token_type_id
        if _MASK not in call.model_input_names:
            del tokens.arrays[_MASK]
        left = self.rules.get("padding_side", call.padding_side) == "left"
        padding = {key: values.get(key, 0) for key in tokens.arrays}
        return replace(tokens, padding=padding, left=left)


def as_tokenizer(
    given: Any, max_length: int | None, rules: Mapping[str, Any]
) -> Tokenizer:
    """Take a tokenizer as it is, or load the one of a model's name or folder.

    :param rules: A stored preprocessing, or the fields of a ``Backbone``.
    """
    if isinstance(given, str | os.PathLike):
        given = load_tokenizer(os.path.expanduser(given))
    most = getattr(given, "model_max_length", math.inf)
    if max_length is None:
        own = min(rules.get("max_length") or math.inf, most)
        max_length = int(own) if own <= MOST_TOKENS else _MAX_LENGTH
    if max_length > most:
        reason = f"{max_length} is more than the tokenizer's model takes"
        raise refusal("max_length", reason, f"give at most {most}")
    name = getattr(given, "name_or_path", None) or getattr(given, "__name__", None)
    name = readable(str(name or type(given).__name__))
    own_rules = {key: rules[key] for key in TEXT_RULES if rules.get(key)}
    return Tokenizer(name, given, int(max_length), own_rules)


def _arrays(
    call: Callable[..., Any], texts: list[str], **options: Any
) -> dict[str, np.ndarray]:
    arrays = {key: np.asarray(value) for key, value in call(texts, **options).items()}
    if {len(array) for array in arrays.values()} != {len(texts)}:
        raise ValueError("it does not return one row for each text")
    return arrays


def _unpadded(arrays: dict[str, np.ndarray], max_length: int) -> Tokens:
    """Find out how ``arrays`` are padded, and keep each text's first tokens."""
    if _MASK not in arrays:  # Nothing tells padding from text.
        count = len(next(iter(arrays.values())))
        return Tokens(arrays, np.zeros(count + 1, int), np.zeros(count, bool), {})
    real = arrays[_MASK] != 0
    left = bool((~real[:, :1] & real[:, -1:]).any())
    values = {
        key: 0 if real.all() else array[~real].flat[0].item()
        for key, array in arrays.items()
        if array.shape[:2] == real.shape
    }
    kept = real & (real.cumsum(axis=1) <= max_length)
    arrays = arrays | {key: arrays[key][kept] for key in values}
    bounds = np.r_[0, kept.sum(axis=1).cumsum()]
    return Tokens(arrays, bounds, real.sum(axis=1) > max_length, values, left)


def _joined(parts: list[Tokens]) -> Tokens:
    keys = parts[0].arrays
    arrays = {key: np.concatenate([p.arrays[key] for p in parts]) for key in keys}
    bounds = np.concatenate([[0], *(np.diff(p.bounds) for p in parts)]).cumsum()
    altered = np.concatenate([p.altered for p in parts])
    return replace(parts[0], arrays=arrays, bounds=bounds, altered=altered)
