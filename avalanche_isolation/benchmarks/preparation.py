"""Preparing new images and texts as a benchmark prepared its own. No Avalanche here."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import IsolationError, refusal
from .._files import user_path
from ..models.backbones.text import stored_tokenizer
from ..models.sequences.formats import PromptFormat, WordFormat, cut_note
from .sources.images import Format, to_pixels, upright
from .sources.source import plain_text
from .tokens import as_tokenizer

Transform = Callable[[Any], Any]


def prepare(
    inputs: Any,
    preprocessing: Mapping[str, Any],
    *,
    transform: Transform | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Any:
    """Turn new images or texts into a batch, exactly as a benchmark did its test set.

    :param inputs: A list of texts, or of images: paths, bytes, open files, PIL images
        or arrays. A single one gives a batch of one.
    :param preprocessing: ``benchmark.info.preprocessing`` or ``model.preprocessing``.
    :param transform: The benchmark's ``eval_transform``, if it had one.
    :param tokenizer: The benchmark's tokenizer, if it cannot be loaded by its name.
    :param trust_remote_code: Run the code that the tokenizer brings along.
    :return: A tensor for images, and a dict of padded tensors for texts. A warning
        counts the texts that were cut.
    """
    batch, count = prepared(
        inputs, preprocessing, transform, tokenizer, trust_remote_code
    )
    if count and isinstance(batch, dict):
        total = len(next(iter(batch.values())))
        warnings.warn(alteration(count, total, preprocessing), stacklevel=2)
    return batch


def alteration(count: int, total: int, preprocessing: Mapping[str, Any]) -> str:
    """Say that ``count`` texts were cut, or images stretched."""
    share = f"{count:,} of {total:,}"
    if preprocessing.get("max_length"):
        return cut_note(count, total, "texts", preprocessing)
    return f"{share} images were too wide or tall to crop, and were stretched whole"


def prepared(
    inputs: Any,
    preprocessing: Mapping[str, Any],
    transform: Transform | None = None,
    tokenizer: Any = None,
    trust: bool = False,
) -> tuple[Any, int]:
    """The batch of :func:`prepare`, and how many inputs were cut or stretched."""
    inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not inputs:
        raise refusal("inputs", "the list is empty", "give at least one")
    if "tokenizer" in preprocessing:
        return _texts(inputs, preprocessing, tokenizer, trust)
    if "image_size" not in preprocessing:
        reason = "it describes neither images nor texts"
        remedy = "train on a benchmark of this package, or prepare the inputs yourself"
        raise refusal("preprocessing", reason, remedy)
    check_transform(preprocessing, transform, "transform")
    form = stored_format(preprocessing)
    scale, offset = scaling(preprocessing["mean"], preprocessing["std"])
    batch, stretched, depths = [], 0, preprocessing.get("bit_depths")
    for position, given in enumerate(inputs):
        named = isinstance(given, str | os.PathLike)
        try:
            image = user_path(given) if named else given
            image = given.read() if _read_once(given) else image
            planes, aspect = _planes(image, form, depths, transform)
        except IsolationError:
            raise
        except Exception as error:  # Pillow's decoders raise many types.
            place = user_path(given) if named else f"image {position}"
            reason = f"it cannot be read as an image ({error})"
            raise refusal(str(place), reason, "check it, or leave it out") from error
        batch.append(planes)
        stretched += transform is None and form.stretches(aspect)
    return normalised(stacked(batch), scale, offset), stretched


def _read_once(image: Any) -> bool:
    """Whether it is an open file that cannot be rewound, such as a pipe."""
    return hasattr(image, "read") and not getattr(image, "seekable", bool)()


def check_transform(
    preprocessing: Mapping[str, Any], transform: Transform | None, option: str
) -> None:
    """Refuse to go on without the user's transform, if the benchmark had one."""
    if transform is None and (name := preprocessing.get("eval_transform")):
        reason = f"the benchmark used {name}, and no code is stored"
        raise refusal(option, reason, f"pass it as {option}=")


def image_preprocessing(form: Format, mean: Any, std: Any) -> dict[str, Any]:
    """Describe how images are prepared, as :func:`prepare` reads it."""
    height, width = form.size
    crop = "central square" if height == width else "central"
    optional = {
        "resize_to": form.resize_to and list(form.resize_to),
        "crop_rounding": form.resize_to and form.crop_rounding,
        "max_aspect": form.crop and form.max_aspect,
        "channel_order": form.channel_order != "RGB" and form.channel_order,
    }
    return {
        "crop": crop if form.crop else "none",
        **({"crop_fraction": form.crop_fraction} if form.crop_fraction < 1 else {}),
        "resize": form.resize,
        "image_size": height if height == width else [height, width],
        "channels": form.channels,
        "mean": mean,
        "std": std,
        **{key: value for key, value in optional.items() if value},
    }


def scaling(mean: Any, std: Any) -> tuple[np.ndarray, np.ndarray]:
    """The factor and the offset that take each channel's bytes to inputs."""
    mean, std = (np.reshape(value, (-1, 1, 1)) for value in (mean, std))
    return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)


def normalised(images: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> Tensor:
    """Scale a batch of bytes. Floats, from a user's transform, are inputs already."""
    inputs = images.astype(np.float32, order="C")
    if images.dtype == np.uint8:
        inputs *= scale
        inputs += offset
    return torch.from_numpy(inputs)


def transformed(image: Any, form: Format, transform: Transform | None) -> np.ndarray:
    """One image's planes: bytes, or the floats that ``transform`` returns."""
    if transform is None:
        return to_pixels(image, form).planes
    picture = upright(image, form)
    try:
        result = transform(picture)
        if isinstance(result, Tensor) and result.is_floating_point():
            if result.dim() != 3:
                raise ValueError(f"it returns the shape {tuple(result.shape)}")
            return result.numpy(force=True)
        return to_pixels(result, replace(form, bits=8)).planes
    except Exception as error:  # The user's own code may raise anything.
        reason = f"it fails on a PIL image ({type(error).__name__}: {error})"
        remedy = "make it return a PIL image, or a tensor of shape (C, H, W)"
        raise refusal("transform", reason, remedy) from error


def stacked(images: Sequence[np.ndarray]) -> np.ndarray:
    """Make a batch of the results of :func:`transformed`."""
    if len(shapes := sorted({image.shape for image in images})) > 1:
        reason = f"it returns tensors of shape {shapes[0]} and {shapes[1]}"
        raise refusal("transform", reason, "let it resize or crop to one size")
    return np.stack(images)


def stored_format(preprocessing: Mapping[str, Any]) -> Format:
    """The format that :func:`image_preprocessing` described."""
    size, resize_to = preprocessing["image_size"], preprocessing.get("resize_to")
    return Format(
        (size, size) if isinstance(size, int) else tuple(size),
        preprocessing["channels"],
        resize=preprocessing["resize"],
        crop=preprocessing["crop"] != "none",
        crop_fraction=preprocessing.get("crop_fraction", 1.0),
        resize_to=resize_to and tuple(resize_to),
        crop_rounding=preprocessing.get("crop_rounding", "down"),
        max_aspect=preprocessing.get("max_aspect"),
        channel_order=preprocessing.get("channel_order", "RGB"),
    )


def _planes(
    image: Any, form: Format, depths: Sequence[int] | None, transform: Transform | None
) -> tuple[np.ndarray, float]:
    """An image's planes, and its width over its height.

    Wide integers are read at the lowest depth among the sources' that holds them.
    """
    converted = to_pixels(image, form)
    if converted.peak:
        needed = max(converted.peak.bit_length(), 8)
        bits = min((depth for depth in depths or () if depth >= needed), default=needed)
        form = replace(form, bits=bits)
    elif transform is None:
        return converted.planes, converted.aspect
    return transformed(image, form, transform), converted.aspect


def _texts(
    texts: list[Any], preprocessing: Mapping[str, Any], tokenizer: Any, trust: bool
) -> tuple[dict[str, Tensor], int]:
    if others := [text for text in texts if not isinstance(text, str)]:
        reason = f"the model reads text, not a {type(others[0]).__name__}"
        raise refusal("inputs", reason, "give strings")
    if tokenizer is None:
        tokenizer = stored_tokenizer(preprocessing, trust)
    texts = list(map(plain_text, texts))
    if "stop_token" in preprocessing:
        encoded = (form := PromptFormat(tokenizer, preprocessing)).inputs(texts)
        return form.batch(encoded.ids), sum(encoded.cut)
    if "words" in preprocessing:
        words = WordFormat(tokenizer, preprocessing)
        encoded, _ = words.inputs([text.split() for text in texts])
        return words.batch(encoded.ids), sum(encoded.cut)
    reader = as_tokenizer(tokenizer, preprocessing["max_length"], preprocessing)
    tokens = reader.tokens("the inputs", texts)
    return tokens.render(np.arange(len(texts)))[0], int(tokens.altered.sum())
