"""Tokenising texts once, and padding each batch to its longest text."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import refusal
from ..models.backbones import load_tokenizer
from .sources.source import encodable

_MASK = "attention_mask"
_MAX_LENGTH = 128


@dataclass(frozen=True)
class Padding:
    """How a tokenizer pads: on which side, and with what for each of its outputs."""

    left: bool
    values: dict[str, Any]

    def join(self, texts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Make a batch of single texts, which may differ in length."""
        batch = {}
        for key in texts[0]:
            parts = [text[key] for text in texts]
            if len({part.shape for part in parts}) == 1:
                batch[key] = torch.stack(parts)
                continue
            flipped = [part.flip(0) for part in parts] if self.left else parts
            value = self.values.get(key, 0)
            padded = torch.nn.utils.rnn.pad_sequence(flipped, True, value)
            batch[key] = padded.flip(1) if self.left else padded
        return batch


@dataclass(frozen=True, eq=False)
class Tokens:
    """A tokenizer's outputs for some texts, from which batches are cut."""

    arrays: dict[str, np.ndarray]
    padding: Padding

    def render(self, rows: Any) -> tuple[dict[str, Tensor], None]:
        """Gather a batch, without the columns that are padding in all its rows."""
        batch = {key: array.take(rows, axis=0) for key, array in self.arrays.items()}
        if _MASK in batch:
            used = batch[_MASK].any(axis=0)
            batch |= {key: batch[key].compress(used, 1) for key in self.padding.values}
        return {key: torch.from_numpy(part) for key, part in batch.items()}, None

    def plain(self) -> Tokens:
        """Return these tokens: texts are not augmented."""
        return self


@dataclass(frozen=True)
class Tokenizer:
    """A user's tokenizer, with the name that a benchmark records."""

    name: str
    call: Callable[..., Any]
    max_length: int

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What a benchmark records of it."""
        described = {"tokenizer": self.name, "max_length": self.max_length}
        named = getattr(self.call, "name_or_path", None)
        return described if named else described | {"by_name": False}

    def tokens(self, place: str, texts: list[str]) -> Tokens:
        """Tokenise all the texts in one call."""
        options: dict[str, Any] = {}
        if hasattr(self.call, "padding_side"):  # One of Hugging Face's.
            options = {"padding": True, "truncation": True, "return_tensors": "np"}
            options["max_length"] = self.max_length
        try:
            outputs = self.call(texts, **options)
            arrays = {key: np.asarray(value) for key, value in outputs.items()}
            if {len(array) for array in arrays.values()} != {len(texts)}:
                raise ValueError("it does not return one row for each text")
            return _cut(arrays, self.max_length, getattr(self.call, "pad_token_id", 0))
        except Exception as error:  # The user's own code may raise anything.
            reason = f"fails on {place} ({type(error).__name__}: {error})"
            remedy = (
                "give a Hugging Face tokenizer with a pad_token, or a function from a "
                "list of texts to a dict of padded tensors"
            )
            raise refusal("tokenizer", reason, remedy) from error


def as_tokenizer(given: Any, max_length: int | None) -> Tokenizer:
    """Take a tokenizer as it is, or load the one of a model's name or folder."""
    if isinstance(given, str | os.PathLike):
        given = load_tokenizer(os.path.expanduser(given))
    most = getattr(given, "model_max_length", math.inf)
    max_length = int(min(_MAX_LENGTH, most) if max_length is None else max_length)
    if max_length > most:
        reason = f"{max_length} is more than the tokenizer's model takes"
        raise refusal("max_length", reason, f"give at most {most}")
    name = getattr(given, "name_or_path", None) or getattr(given, "__name__", None)
    return Tokenizer(encodable(str(name or type(given).__name__)), given, max_length)


def _cut(arrays: dict[str, np.ndarray], max_length: int, pad_id: int) -> Tokens:
    """Find out how ``arrays`` are padded, and keep each text's first tokens."""
    if _MASK not in arrays:  # Nothing tells padding from text.
        return Tokens(arrays, Padding(False, {}))
    blank = arrays[_MASK] == 0
    left = bool((blank[:, 0] & ~blank[:, -1]).any())
    values = {
        key: array[blank].flat[0].item() if blank.any() else 0
        for key, array in arrays.items()
        if array.shape[:2] == blank.shape
    }
    if "input_ids" in values and not blank.any():
        values["input_ids"] = pad_id
    if blank.shape[1] > max_length:
        # Padding on the left moves each text's start to a column of its own.
        starts = np.minimum(blank.argmin(axis=1), blank.shape[1] - max_length)
        kept = np.arange(len(blank))[:, None], starts[:, None] + np.arange(max_length)
        arrays |= {key: arrays[key][kept] for key in values}
    return Tokens(arrays, Padding(left, values))
