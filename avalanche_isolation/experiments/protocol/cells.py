"""A cell is one run: a stream, a model, a method, their settings and a seed."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import PydanticCustomError


class Settings(BaseModel):
    """How a cell trains and is measured. The defaults serve every method.

    A cell's key leaves out settings at their default, so a new setting keeps old
    results valid, and a default must never change.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False
    )

    epochs: int = Field(9, ge=1)
    batch_size: int = Field(64, ge=1)
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    lr: float = Field(2e-3, gt=0)
    schedule: Literal["linear", "constant"] = "linear"
    momentum: float = Field(0.0, ge=0, lt=1)
    nesterov: bool = False
    weight_decay: float = Field(0.0, ge=0)
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    accumulate: int = Field(1, ge=1)
    channels_last: bool = False
    train_limit: int | None = Field(None, ge=1)
    test_limit: int | None = Field(None, ge=1)
    image_size: int | list[int] | None = None
    augment: bool | Literal["flip"] = False
    evaluate_on: Literal["test", "validation"] = "test"
    validation: float = Field(0.1, gt=0, lt=1)
    matrix: Literal["full", "ends"] = "full"
    curves: bool = False
    batch_statistics: bool = False
    unknown_inputs: bool = False
    rounds: int = Field(1, ge=1, le=1000)
    online: bool = False
    boundaries: bool = False
    blur: int = Field(0, ge=0)
    stray: float = Field(0.0, ge=0, lt=1)

    @field_validator("image_size", "augment", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, check: Any, field: Any) -> Any:
        """Report one problem, where pydantic has one for each type of a union."""
        try:
            return check(value)
        except ValueError:
            remedy = "give a whole number, or [height, width]"
            if field.field_name == "augment":
                remedy = 'give true, false or "flip"'
            raise PydanticCustomError("choice", "{it}", {"it": remedy}) from None


class Component(BaseModel):
    """A stream, a model or a method: a name or an import path, with its options."""

    model_config = ConfigDict(frozen=True)

    name: str
    options: dict[str, Any] = {}


class Cell(BaseModel):
    """One run: all that its results depend on.

    :param digests: Hashes of the stream's sources, of a pretrained model and of the
        code behind an import path, which count in place of their paths, and then this
        package's version.
    """

    model_config = ConfigDict(frozen=True)

    stream: Component
    model: Component
    method: Component
    settings: Settings
    seed: int
    digests: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """The name of the result's file: equal for equal cells, and readable."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        content["stream"].get("options", {}).pop("sources", None)
        if self.settings.evaluate_on == "test":
            content["settings"].pop("validation", None)
        names = []
        for kind in ("stream", "model", "method"):
            content[kind]["name"] = content[kind]["name"].rstrip("/").rpartition("/")[2]
            names.append(slug(content[kind]["name"].rpartition(":")[2]))
        return f"{'_'.join(names)}_s{self.seed}_{digest(content)}"

    def changed(self, **settings: Any) -> Cell:
        """Return this cell with other settings."""
        changed = self.settings.model_copy(update=settings)
        return self.model_copy(update={"settings": changed})


def digest(content: Any) -> str:
    """Hash JSON-ready content, in which 1 equals 1.0 and key order is free."""
    plain = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:12]


def slug(text: str) -> str:
    """Turn a user's name into a part of a file name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:48].strip("-") or "x"
