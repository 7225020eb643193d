"""All that a benchmark is asked for, and the checks that need no data."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from .._errors import Problem, check_choice, check_count, check_number, refusal
from ..models.backbones import Backbone
from ..subnets.objectives import Objective, as_objective
from .catalog import OBJECTIVES, SCENARIOS, Stream
from .preparation import stored_format
from .sources.images import MAX_ASPECT, Format
from .sources.source import class_name
from .sources.torch_datasets import is_dataset
from .tokens import MOST_TOKENS

# Far above any real use, so that a slip is refused before it fills the memory.
MAX_IMAGE_SIZE, MAX_EXPERIENCES, _MAX_CLASSES = 1024, 10_000, 1_000_000
MAX_SEED = 2**32 - 1  # The most that NumPy takes.
_IMAGE_SIZE = 32  # That of CIFAR, which the papers' networks are made for.
_MOST_CACHED = 2**30  # The bytes of one source, unless the user asks for the cache.
_TRANSFORMS = ("train_transform", "eval_transform")
_FOR_TEXT = ("max_length", "text_column")
_FOR_IMAGES = ("image_size", "channels", "augment", "cache", *_TRANSFORMS)
_CHOICES: dict[str, Sequence[Any]] = {
    "scenario": SCENARIOS,
    "objective": OBJECTIVES,
    "channels": (1, 3, None),
    "cache": (True, False, None),
    "augment": (False, True, "flip"),
}
_RANGES = {
    "seed": (0, MAX_SEED),
    "train_limit": (1, math.inf),
    "test_limit": (1, math.inf),
    "first_label": (0, _MAX_CLASSES),
    "max_length": (1, MOST_TOKENS),
    "max_answer_length": (1, MOST_TOKENS),
}


@dataclass(frozen=True)
class Earlier:
    """What a trained model fixes for a source that is appended to it.

    :param label: The task label that the source joins, outside the task scenario.
    :param names: That label's class names, by id.
    :param following: The first class id that it does not use.
    """

    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    label: int = 0
    names: Mapping[int, str] = field(default_factory=dict)
    following: int = 0


@dataclass
class Options:
    """See :func:`~avalanche_isolation.benchmarks.heterogeneous_benchmark`.

    The ``backbone`` is opened at once, and one for text gives the ``tokenizer``.

    :param recipe: The variants, order and normalisation of a named stream.
    """

    sources: Sequence[Any]
    scenario: str
    channels: int | None = None
    data_root: str | os.PathLike[str] | None = None
    image_size: int | Sequence[int] | None = None
    train_limit: int | None = None
    test_limit: int | None = None
    seed: int = 0
    validation: float = 0.0
    test_fraction: float = 0.2
    classes: Any = None
    splits: Any = 1
    order: Any = None
    augment: bool | str = False
    download: bool = False
    skip_unreadable: bool = False
    first_label: int = 0
    objective: str = "classification"
    tokenizer: Any = None
    max_length: int | None = None
    max_answer_length: int | None = None
    text_column: str | Sequence[str | None] | None = None
    label_column: str | Sequence[str | None] | None = None
    backbone: Any = None
    train_transform: Any = None
    eval_transform: Any = None
    cache: bool | None = None
    recipe: Stream = field(default=Stream("", "task", ()))
    earlier: Earlier = field(default_factory=Earlier)

    def __post_init__(self) -> None:
        given = self.sources
        pair = isinstance(given, tuple) and len(given) == 2 and is_dataset(given[0])
        if pair or not isinstance(given, list | tuple) or not given:
            remedy = 'give a list, such as ["mnist", "photos", (train_set, test_set)]'
            raise refusal("sources", "is not a list of one or more sources", remedy)
        if not isinstance(self.backbone, Backbone | None):
            self.backbone = Backbone.open(self.backbone)
        if (
            self.tokenizer is None
            and self.backbone
            and self.backbone.modality == "text"
        ):
            self.tokenizer = self.backbone.tokenizer()

    @property
    def modality(self) -> str:
        """``"image"`` or ``"text"``."""
        return "image" if self.tokenizer is None else "text"

    @property
    def goal(self) -> Objective:
        """The objective that ``objective`` names. ``problems`` reports a wrong name."""
        known = self.objective in OBJECTIVES
        return as_objective(self.objective if known else Options.objective)

    @property
    def form(self) -> Format:
        """The size of the images and how they get it, once the options are checked."""
        own, masks = self.backbone, self.goal.per_pixel
        if "image_size" in self.earlier.preprocessing:
            return replace(stored_format(self.earlier.preprocessing), masks=masks)
        asked = self.image_size or (own and own.image_size) or _IMAGE_SIZE
        height, width = _sides(asked)
        size = int(height), int(width)
        form = Format(size, int(self.channels or 3), masks, max_aspect=MAX_ASPECT)
        if not own:
            return form
        form = replace(form, channels=len(own.mean), channel_order=own.channel_order)
        form = replace(form, resize=own.resize, crop=own.crop)
        if own.crop_rounding is None:
            return replace(form, crop_fraction=own.crop_fraction)
        # No processor of transformers can crop to another shape than a square's.
        square = size[0] == size[1] or size == own.image_size
        height, width = (math.floor(side / own.crop_fraction) for side in size)
        form = replace(form, resize_to=(height, width), crop_rounding=own.crop_rounding)
        return replace(form, crop=own.crop and square)

    @property
    def transforms(self) -> list[str]:
        """The names of the user's transforms."""
        return [name for name in _TRANSFORMS if getattr(self, name) is not None]

    @property
    def needs_cache(self) -> bool:
        """Whether masks or a stream's variants are made from the cached pixels."""
        return self.goal.per_pixel or set(self.recipe.variants) != {"plain"}

    def cached(self, images: int) -> bool:
        """Whether a source of so many images is kept at the size of the inputs."""
        if self.cache is not None:
            return self.cache
        small = images * math.prod(self.form.shape) <= _MOST_CACHED
        return self.needs_cache or (small and not self.transforms)

    def for_each_source(self, option: str) -> list[Any]:
        """The values of an option that is given once, or as a list over the sources."""
        value = getattr(self, option)
        one_subset = option == "classes" and _is_subset(value)
        listed = isinstance(value, list | tuple) and not one_subset
        return list(value) if listed else [value] * len(self.sources)

    @property
    def subsets(self) -> list[tuple[str, ...]]:
        """The names of the classes to keep of each source. Empty means all."""
        return [
            tuple(dict.fromkeys(map(class_name, given))) if _is_subset(given) else ()
            for given in self.for_each_source("classes")
        ]

    def ordered(self, experiences: list[Any]) -> list[Any]:
        """Put the experiences in the order asked for."""
        if isinstance(self.order, str | None):
            return experiences[::-1] if self.order else experiences
        return [experiences[position] for position in self.order]

    def problems(self) -> Iterator[Problem]:
        """Yield what is wrong, as far as it can be told without the sources."""
        for name, choices in _CHOICES.items():
            yield from check_choice(name, getattr(self, name), choices)
        if (size := self.image_size) is not None:
            yield from _check_counts("image_size", _sides(size), MAX_IMAGE_SIZE)
        for name, bounds in _RANGES.items():
            if (value := getattr(self, name)) is not getattr(Options, name):
                yield from check_count(name, value, *bounds)
        yield from check_number("validation", self.validation, "[0, 1)")
        yield from check_number("test_fraction", self.test_fraction, "[0, 1)")
        if self.first_label != 0 and self.scenario in ("domain", "class"):
            reason = f"the {self.scenario} scenario labels every task 0"
            yield Problem("first_label", reason, "leave it out, or use scenario='task'")
        if self.scenario == "class" and not self.goal.has_classes:
            reason = f"{self.objective} has no growing set of classes"
            yield Problem("scenario", reason, "choose 'task' or 'domain'")
        yield from self._input_problems()
        yield from self._source_problems()

    def _input_problems(self) -> Iterator[Problem]:
        """Check the options of images and of texts, and that they are not mixed."""
        text = self.modality == "text"
        for name in _FOR_IMAGES if text else _FOR_TEXT:
            given = getattr(self, name) != getattr(Options, name)
            if given and text:
                yield Problem(name, "is for images, not for text", "leave it out")
            elif given:
                yield Problem(name, "is for text", "leave it out, or pass a tokenizer")
        if text and not (self.goal.has_classes or self.goal.per_token):
            yield Problem("objective", "is for images, not for text", "leave it out")
        known = self.earlier.preprocessing or self.backbone
        if self.goal.per_token and not (text and known):
            reason = f"{self.objective} needs to know the model that reads the texts"
            yield Problem("objective", reason, "pass a model for text as backbone=")
        if self.max_answer_length is not None and not self.goal.generates:
            remedy = "leave it out, or pass objective='generation'"
            yield Problem("max_answer_length", "is for generation", remedy)
        named = isinstance(self.tokenizer, str | os.PathLike)
        if text and not (named or callable(self.tokenizer)):
            remedy = "give a tokenizer, a function, or a model's name or folder"
            yield Problem("tokenizer", "cannot be called", remedy)
        if self.backbone and self.backbone.modality == "image":
            name, channels = self.backbone.name, len(self.backbone.mean)
            if text:
                reason = f"{name} is a model for images"
                yield Problem("tokenizer", reason, "leave it out")
            if self.channels not in (None, channels):
                yield Problem("channels", f"{name} takes {channels}", "leave it out")
        for name in self.transforms:
            if not callable(getattr(self, name)):
                remedy = "give a function of a PIL image, such as v2.Compose([...])"
                yield Problem(name, "cannot be called", remedy)
            if self.cache:
                reason = f"{name} needs the original images"
                yield Problem("cache", reason, "leave it out")
        if self.needs_cache:
            reason = "this stream changes the cached pixels"
            if self.goal.per_pixel:
                reason = "masks are always resized with their images, and cached"
            for name in self.transforms + ["cache"] * (self.cache is False):
                yield Problem(name, reason, "leave it out; augment shifts and mirrors")

    def _source_problems(self) -> Iterator[Problem]:
        """Check the options that may differ between sources, and then ``order``."""
        count, each = len(self.sources), self.for_each_source
        for name in ("classes", "splits", "text_column", "label_column"):
            if len(each(name)) != count:
                reason = f"has {len(each(name))} entries for {count} source(s)"
                yield Problem(name, reason, "give one for all, or one for each source")
        for name in ("text_column", "label_column"):
            if not all(isinstance(column, str | None) for column in each(name)):
                remedy = "give a column's name, or a name or None for each source"
                yield Problem(name, f"{getattr(self, name)!r} names no columns", remedy)
        if not all(subset is None or _is_subset(subset) for subset in each("classes")):
            remedy = "give a list of class names, or a list or None for each source"
            yield Problem("classes", f"{self.classes!r} names no subset", remedy)
        splits = each("splits")
        if wrong := _check_counts("splits", splits, MAX_EXPERIENCES):
            yield from wrong
            return
        if not self.goal.has_classes:
            given = {"classes": self.classes is not None, "splits": sum(splits) > count}
            reason = f"chooses samples by class, which {self.objective} cannot"
            yield from (Problem(n, reason, "leave it out") for n in given if given[n])
        if not _is_order(self.order, total := sum(splits) * len(self.recipe.variants)):
            reason = f"{self.order!r} is not an order of {total} experiences"
            remedy = f'give "reversed", or each of 0 to {total - 1} once'
            yield Problem("order", reason, remedy)


def _check_counts(name: str, values: Sequence[Any], most: int) -> list[Problem]:
    """Check several values of one option, and report the first that is wrong."""
    return next(filter(None, (check_count(name, n, 1, most) for n in values)), [])


def _sides(size: Any) -> tuple[Any, Any]:
    pair = isinstance(size, list | tuple) and len(size) == 2
    return (size[0], size[1]) if pair else (size, size)


def _is_subset(value: Any) -> bool:
    sized = isinstance(value, list | tuple | range) and 0 < len(value) <= _MAX_CLASSES
    return sized and all(isinstance(name, str | Integral) for name in value)


def _is_order(order: Any, count: int) -> bool:
    if isinstance(order, str | None):
        return order in ("reversed", None)
    fits = hasattr(order, "__len__") and len(order) == count
    whole = fits and all(isinstance(position, Integral) for position in order)
    return whole and sorted(order) == list(range(count))
