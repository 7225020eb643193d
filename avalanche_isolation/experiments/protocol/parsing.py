"""Reading a protocol and expanding it into labelled variants. No PyTorch here."""

from __future__ import annotations

import itertools
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from avalanche_isolation._errors import Problem, raise_any, refusal, suggest
from avalanche_isolation._files import user_path
from avalanche_isolation.benchmarks.catalog import STREAMS
from avalanche_isolation.experiments.protocol.catalog import (
    METHODS,
    MODELS,
    pretrained_source,
)
from avalanche_isolation.experiments.protocol.cells import Cell, Component, Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_RUNS = 100_000  # Far more than can be trained, and still quick to list.
_KNOWN = {"streams": [*STREAMS], "models": [*MODELS], "methods": [*METHODS]}
_Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class _Entry(BaseModel):
    """Any other key is a setting, or else an option of the thing named."""

    model_config = ConfigDict(extra="allow", strict=True)

    name: str
    label: str | None = Field(default=None, min_length=1)
    sweep: _Grid = {}
    tune: _Grid = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class _Document(BaseModel):
    """Any other key is a setting."""

    model_config = ConfigDict(strict=True)

    version: int = Field(1, ge=1, le=1)
    title: str | None = None
    reference: str | None = None
    data_root: str | None = None
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field([0], min_length=1)
    streams: list[_Entry] = Field(min_length=1)
    models: list[_Entry] = Field([_Entry(name="cnn8")], min_length=1)
    methods: list[_Entry] = Field(min_length=1)


class Variant:
    """One stream, model or method of a study, at one point of its sweep.

    :ivar values: Its settings and options, mixed as the protocol has them.
    :ivar family: The label without the sweep's point.
    :ivar candidates: The values among which validation accuracy chooses. If nothing is
        tuned, there is one empty candidate.
    """

    def __init__(self, entry: _Entry, point: dict[str, Any]):
        self.name, self.point = entry.name, point
        self.family = entry.label or entry.name
        self.label = self.family + (f" ({describe_point(point)})" if point else "")
        self.values = {**(entry.model_extra or {}), **point}
        self.candidates = _points(entry.tune)


@dataclass(frozen=True)
class Protocol:
    """A study: every stream with every model, method and seed.

    :param settings: The defaults, which a variant may replace.
    :param forced: The command line's settings, which replace all others.
    :param folder: Where the protocol's relative paths start.
    """

    name: str
    title: str
    reference: str | None
    streams: list[Variant]
    models: list[Variant]
    methods: list[Variant]
    seeds: list[int]
    settings: dict[str, Any]
    forced: dict[str, Any]
    folder: Path
    data_root: Path | None

    def cell(self, stream: Variant, model: Variant, method: str, values: Any) -> Cell:
        """Sort three entries' values into settings and options, for the first seed.

        :param values: The method's, with those of one candidate if it is tuned.
        """
        options = [dict(stream.values), dict(model.values), dict(values)]
        settings = dict(self.settings)
        for entry in options:
            settings |= {k: entry.pop(k) for k in Settings.model_fields if k in entry}
        options[1] |= options[2].pop("model_options", {})
        own = "sources" in stream.values  # Then the name is only a label.
        return Cell(
            stream=Component(
                name="sources" if own else stream.name, options=options[0]
            ),
            model=Component(name=model.name, options=options[1]),
            method=Component(name=method, options=options[2]),
            settings=Settings(**settings | self.forced),
            seed=self.seeds[0],
        )


def read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a protocol file into a dictionary."""
    try:
        return tomllib.loads(user_path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise refusal(str(path), str(error.strerror), "check the path") from None
    except UnicodeDecodeError:
        raise refusal(str(path), "it is not UTF-8 text", "save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        reason = f"it is not valid TOML: {error}"
        raise refusal(str(path), reason, "correct that line") from None


def parse_protocol(
    content: Mapping[str, Any],
    name: str,
    folder: Path,
    forced: Mapping[str, Any] | None = None,
) -> Protocol:
    """Check a protocol's shape, names and settings, and expand its sweeps.

    :raises IsolationError: With every problem that shows without PyTorch.
    """
    forced = dict(forced or {})
    extra = {k: v for k, v in content.items() if k not in _Document.model_fields}
    valid = [*Settings.model_fields, *_Document.model_fields]
    problems = [
        Problem(key, "there is no such setting", suggest(key, valid))
        for key in extra
        if key not in valid
    ]
    problems += _check_settings("", extra) + _check_settings("", forced)
    try:
        json.dumps(dict(content), allow_nan=False)
        document = _Document.model_validate(dict(content))
    except ValidationError as error:
        raise_any(problems, _problems("", error))
    except (TypeError, ValueError):
        reason = "it holds a date, an infinity or a NaN"
        raise_any(problems, [Problem(name, reason, "give numbers or quoted text")])
    kinds: dict[str, list[_Entry]] = {kind: getattr(document, kind) for kind in _KNOWN}
    runs = len(document.seeds)
    for entries in kinds.values():
        grids = ([*entry.sweep.values(), *entry.tune.values()] for entry in entries)
        runs *= sum(math.prod(map(len, grid)) for grid in grids)
    if runs > MOST_RUNS:
        reason = f"it has up to {runs:,} runs, and the limit is {MOST_RUNS:,}"
        raise refusal(name, reason, "shorten its sweeps or split it")
    variants = {}
    for kind, entries in kinds.items():
        variants[kind] = [Variant(e, at) for e in entries for at in _points(e.sweep)]
        problems += _check_variants(kind, variants[kind], folder)
    labels = [variant.label for variant in variants["methods"]]
    if document.reference not in (None, *labels):
        reason = f"no method is labelled {document.reference!r}"
        remedy = suggest(document.reference, labels)
        problems.append(Problem("reference", reason, remedy))
    if len(set(document.seeds)) < len(document.seeds):
        problems.append(Problem("seeds", "a seed is repeated", "list each once"))
    raise_any(dict.fromkeys(problems))
    root = document.data_root
    return Protocol(
        name=name,
        title=document.title or name,
        reference=document.reference,
        seeds=document.seeds,
        settings=extra,
        forced=forced,
        folder=folder,
        data_root=None if root is None else folder / user_path(root),
        **variants,
    )


def describe_point(point: Mapping[str, Any]) -> str:
    """Word a point of a sweep: ``alpha=5, width=8``."""
    return ", ".join(
        describe_point(value) if isinstance(value, dict) else f"{key}={value}"
        for key, value in point.items()
    )


def _points(grid: _Grid) -> list[dict[str, Any]]:
    product = itertools.product(*grid.values())
    return [dict(zip(grid, values, strict=True)) for values in product]


def _check_variants(kind: str, variants: list[Variant], folder: Path) -> list[Problem]:
    problems = [
        Problem(f"{kind}: {label}", "the label is repeated", "give each its own label")
        for label, count in Counter(variant.label for variant in variants).items()
        if count > 1
    ]
    for variant in variants:
        place, name, known = f"{kind}: {variant.family}", variant.name, _KNOWN[kind]
        own = "sources" in variant.values if kind == "streams" else ":" in name
        own = own or (kind == "models" and bool(pretrained_source(name, folder)))
        if not own and name not in known:
            reason, remedy = f"there is no {kind[:-1]} {name!r}", suggest(name, known)
            if kind == "models" and remedy.startswith("use"):
                remedy += ", a model's folder, or a published name as OWNER/NAME"
            problems.append(Problem(place, reason, remedy))
        if variant.candidates[0] and kind != "methods":
            remedy = "move it to a method, or use sweep"
            problems.append(Problem(place, "only a method can have tune", remedy))
        for values in (variant.values, *variant.candidates):
            problems += _check_settings(f"{place}: ", values)
            if not isinstance(values.get("model_options", {}), dict):
                remedy = "write a table, such as {width = 4}"
                problems.append(Problem(place, "model_options is no table", remedy))
        for key in variant.candidates[0]:
            if key in variant.values:
                reason = f"{key} is both set and tuned"
                problems.append(Problem(place, reason, "keep one of the two"))
    return problems


def _check_settings(place: str, values: Mapping[str, Any]) -> list[Problem]:
    try:
        Settings(**{k: v for k, v in values.items() if k in Settings.model_fields})
    except ValidationError as error:
        return _problems(place, error)
    return []


def _problems(place: str, error: ValidationError) -> list[Problem]:
    problems = []
    for item in error.errors():
        where = place + ".".join(map(str, item["loc"]))
        if item["type"] == "missing":
            problems.append(Problem(where, "it is missing", "add it"))
        else:
            remedy = item["msg"].replace("Input should be", "make it")
            reason = f"{item['input']!r:.60} is not allowed"
            problems.append(Problem(where, reason, remedy[0].lower() + remedy[1:]))
    return problems
