"""The options that every benchmark takes, and their checks."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from .._errors import Problem, check_count, check_number
from ..models.backbones import Backbone
from .catalog import OBJECTIVES, SCENARIOS
from .preparation import stored_format
from .sources.images import MAX_ASPECT, Format
from .tokens import MOST_TOKENS, Tokenizer, as_tokenizer

MAX_IMAGE_SIZE = 1024
MAX_EXPERIENCES = 10_000
_MOST_CACHED = 2**30  # The bytes of one source, unless the user asks for the cache.
_TRANSFORMS = ("train_transform", "eval_transform")


def check_range(name: str, value: Any, least: int, most: int) -> list[Problem]:
    """Check that an option is a whole number from ``least`` to ``most``."""
    if not check_count(name, value, least) and value <= most:
        return []
    remedy = f"give a whole number from {least} to {most:,}"
    return [Problem(name, f"{value!r} is out of range", remedy)]


def _sides(size: Any) -> tuple[Any, Any]:
    pair = isinstance(size, list | tuple) and len(size) == 2
    return (size[0], size[1]) if pair else (size, size)


@dataclass(frozen=True)
class Earlier:
    """What a trained model fixes for a source that is appended to it.

    :param label: The task label that the source joins, outside the task scenario.
    :param names: That label's class names, by id.
    :param following: The first class id that it does not use.
    """

    preprocessing: Mapping[str, Any]
    label: int = 0
    names: Mapping[int, str] = field(default_factory=dict)
    following: int = 0


@dataclass(frozen=True)
class Options:
    """See :func:`~avalanche_isolation.benchmarks.heterogeneous_benchmark`."""

    scenario: str
    channels: int | None = None
    data_root: str | os.PathLike[str] | None = None
    image_size: int | Sequence[int] | None = None
    train_limit: int | None = None
    test_limit: int | None = None
    seed: int = 0
    validation: float = 0.0
    test_fraction: float = 0.2
    order: Sequence[int] | str | None = None
    augment: bool | str = False
    download: bool = False
    skip_unreadable: bool = False
    first_label: int = 0
    objective: str = "classification"
    tokenizer: Any = None
    max_length: int | None = None
    text_column: str | Sequence[str | None] | None = None
    label_column: str | Sequence[str | None] | None = None
    backbone: Any = None
    train_transform: Any = None
    eval_transform: Any = None
    cache: bool | None = None
    earlier: Earlier | None = None

    def opened(self) -> Options:
        """Replace the backbone's name by its description, and take its tokenizer."""
        backbone, tokenizer = self.backbone, self.tokenizer
        if not isinstance(backbone, Backbone | None):
            backbone = Backbone.open(backbone)
        if backbone and backbone.modality == "text" and tokenizer is None:
            tokenizer = backbone.tokenizer()
        return replace(self, backbone=backbone, tokenizer=tokenizer)

    @property
    def form(self) -> Format:
        """The size of the images and how they get it, once the options are checked."""
        if self.earlier and "image_size" in self.earlier.preprocessing:
            stored = stored_format(self.earlier.preprocessing)
            return replace(stored, masks=self.objective == "segmentation")
        own, masks = self.backbone, self.objective == "segmentation"
        height, width = _sides(self.image_size or (own and own.image_size) or 32)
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

    def text_reader(self) -> Tokenizer:
        """The tokenizer, with the length and rules of the model or the backbone."""
        own = vars(self.backbone) if self.backbone else {}
        rules = self.earlier.preprocessing if self.earlier else own
        return as_tokenizer(self.tokenizer, self.max_length, rules)

    @property
    def transforms(self) -> list[str]:
        """The names of the user's transforms."""
        return [name for name in _TRANSFORMS if getattr(self, name) is not None]

    def cached(self, images: int) -> bool:
        """Whether a source of so many images is kept at the size of the inputs."""
        if self.cache is not None:
            return self.cache
        small = images * math.prod(self.form.shape) <= _MOST_CACHED
        return self.form.masks or (small and not self.transforms)

    @property
    def noun(self) -> str:
        """What messages call one input."""
        return "image" if self.tokenizer is None else "text"

    def problems(self) -> Iterator[Problem]:
        """Yield what is wrong, as far as it can be told without the sources."""
        choices: dict[str, tuple[Any, ...]] = {
            "scenario": SCENARIOS,
            "objective": OBJECTIVES,
            "channels": (1, 3, None),
            "cache": (True, False, None),
            "augment": (False, True, "flip"),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                remedy = f"choose from {', '.join(map(repr, allowed))}"
                yield Problem(name, f"{value!r} is not a choice", remedy)
        if self.image_size is not None:
            sides = _sides(self.image_size)
            yield from dict.fromkeys(
                problem
                for side in sides
                for problem in check_range("image_size", side, 1, MAX_IMAGE_SIZE)
            )
        yield from check_range("seed", self.seed, 0, 2**32 - 1)
        for name in ("train_limit", "test_limit"):
            if getattr(self, name) is not None:
                yield from check_count(name, getattr(self, name))
        yield from check_number("validation", self.validation, "[0, 1)")
        yield from check_number("test_fraction", self.test_fraction, "(0, 1)")
        yield from check_range("first_label", self.first_label, 0, 1_000_000)
        if self.first_label != 0 and self.scenario in ("domain", "class"):
            reason = f"the {self.scenario} scenario labels every task 0"
            yield Problem("first_label", reason, "leave it out, or use scenario='task'")
        if self.scenario == "class" and self.objective in OBJECTIVES[1:]:
            reason = f"{self.objective} has no growing set of classes"
            yield Problem("scenario", reason, "choose 'task' or 'domain'")
        yield from self._input_problems()
        yield from self._image_problems()

    def _input_problems(self) -> Iterator[Problem]:
        """Refuse the options of images for text, and those of text for images."""
        unused = ["max_length", "text_column"]
        reason, remedy = "is for text", "leave it out, or pass a tokenizer"
        if self.tokenizer is not None:
            unused = ["image_size", "channels", "augment", "objective", "cache"]
            unused += _TRANSFORMS
            reason, remedy = "is for images, not for text", "leave it out"
            if self.max_length is not None:
                yield from check_range("max_length", self.max_length, 1, MOST_TOKENS)
            named = isinstance(self.tokenizer, str | os.PathLike)
            if not (named or callable(self.tokenizer)):
                advice = "give a tokenizer, a function, or a model's name or folder"
                yield Problem("tokenizer", "cannot be called", advice)
        for name in unused:
            if getattr(self, name) != getattr(Options, name):
                yield Problem(name, reason, remedy)

    def _image_problems(self) -> Iterator[Problem]:
        if self.backbone and self.backbone.modality == "image":
            name, channels = self.backbone.name, len(self.backbone.mean)
            if self.tokenizer is not None:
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
        if self.objective == "segmentation":
            reason = "masks are always resized with their images, and cached"
            for name in self.transforms + ["cache"] * (self.cache is False):
                yield Problem(name, reason, "leave it out; augment shifts and mirrors")

    def order_problems(self, count: int) -> Iterator[Problem]:
        """Check ``order`` against the number of experiences."""
        order: Any = self.order
        if order is None or (isinstance(order, str) and order == "reversed"):
            return
        fits = hasattr(order, "__len__") and len(order) == count
        whole = fits and all(isinstance(i, Integral) for i in order)
        if not whole or sorted(order) != list(range(count)):
            reason = f"{order!r} is not an order of {count} experiences"
            yield Problem(
                "order", reason, f'give "reversed", or each of 0 to {count - 1} once'
            )

    def positions(self, count: int) -> list[int]:
        """List the experiences in the order asked for."""
        if isinstance(self.order, str):
            return list(reversed(range(count)))
        return [int(i) for i in (range(count) if self.order is None else self.order)]
