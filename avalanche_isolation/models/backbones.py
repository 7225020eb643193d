"""Pretrained models of timm and transformers, by published name or from a folder.

This module imports no Avalanche, and each library only for its own kind of model.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from avalanche_isolation._errors import IsolationError, check_count, raise_any, refusal
from avalanche_isolation._files import user_path

_CLASSIFIERS = {
    "image": "AutoModelForImageClassification",
    "text": "AutoModelForSequenceClassification",
}
_SAVING = "save it there with save_pretrained, with its image processor or tokenizer"


@dataclass(frozen=True)
class Backbone:
    """A pretrained model, and the inputs that it expects. Get one from :meth:`open`.

    :param name: Its published name, or the absolute path of its folder.
    :param library: ``"timm"`` or ``"transformers"``.
    :param modality: ``"image"`` or ``"text"``.
    :param revision: A published model's commit, or the SHA-256 of a folder's files.
    :param local: Whether it is a local folder.
    :param image_size: The height and width of its inputs.
    :param mean: What it subtracts from each channel of pixels in [0, 1].
    :param std: What it then divides each channel by.
    :param resize: Its interpolation, such as ``"bicubic"``.
    :param crop: Whether it takes the centre of an image, or else stretches the image.
    :param crop_fraction: The share of each side that is kept before resizing.
    """

    name: str
    library: str
    modality: str
    revision: str
    local: bool = False
    trust_remote_code: bool = False
    image_size: tuple[int, int] | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    resize: str = "bicubic"
    crop: bool = True
    crop_fraction: float = 1.0

    @classmethod
    def open(
        cls,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> Backbone:
        """Describe a model of the Hugging Face Hub, or the one in a folder.

        :param name: Such as ``"timm/resnet18.a1_in1k"``. A folder of that name wins.
        :param revision: A branch, tag or commit of a published model; ``main`` by
            default. A folder's files must have this hash.
        :param trust_remote_code: Run the code that the model brings along.
        :raises IsolationError: If it cannot be found, or its library is missing.
        """
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            remedy = "give a published model's name, or a folder"
            raise refusal("backbone", f"{name!r:.60} names no model", remedy)
        if not isinstance(trust_remote_code, bool):
            reason = f"{trust_remote_code!r} is neither true nor false"
            raise refusal("trust_remote_code", reason, "give one of the two")
        folder = user_path(name)
        if os.path.isdir(folder):
            return _open_folder(folder.resolve(), revision, trust_remote_code)
        explicit = not isinstance(name, str) or name.startswith((".", "~"))
        if explicit or folder.is_absolute() or os.path.exists(folder):
            remedy = "give the folder that holds the model's config.json"
            raise refusal(os.fspath(name), "is not a folder", remedy)
        return _open_published(os.fspath(name), revision, trust_remote_code)

    def classifier(
        self,
        num_classes: int,
        image_size: int | tuple[int, int] | None = None,
        *,
        seed: int = 0,
    ) -> nn.Module:
        """Build the library's own classifier, in float32, with the model's weights.

        Weights that the model lacks, such as a new head, come from ``seed``.

        :param image_size: The size of the inputs, if it is not the model's own.
        """
        raise_any(check_count("num_classes", num_classes))
        size: Any = image_size or self.image_size
        size = (size, size) if isinstance(size, int) else size and tuple(size)
        build = _timm_classifier if self.library == "timm" else _transformers_classifier
        with _loading(self.name), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return build(self, int(num_classes), size).float()

    def tokenizer(self) -> Any:
        """Load a text model's tokenizer.

        If it has no padding token, it pads with its end-of-text token.
        """
        if self.modality != "text":
            reason = "it is a model for images, and has no tokenizer"
            raise refusal(self.name, reason, "give a model for text")
        return load_tokenizer(self.name, **self._source)

    def files(self) -> Path:
        """Its own folder, or the one to which it is downloaded."""
        if self.local:
            return Path(self.name)
        return _published_config(self.name, self.revision).parent

    @property
    def _source(self) -> dict[str, Any]:
        """The arguments that pin each ``from_pretrained`` to this model."""
        revision = None if self.local else self.revision
        return {"revision": revision, "trust_remote_code": self.trust_remote_code}


def load_tokenizer(
    name: str, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """Load the tokenizer of a published model or a folder, which needs no weights."""
    with _loading(name):
        tokenizer = _library("transformers", name).AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # Made up, with no files.
        raise refusal(name, "it has no tokenizer", _SAVING)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _library(module: str, name: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        remedy = 'run pip install "avalanche_isolation[pretrained]"'
        raise refusal(name, f"it needs {module}", remedy) from error


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except IsolationError:
        raise
    except Exception as error:  # The network, the folder or the files in it.
        said = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        if "trust_remote_code" in said:
            remedy = (
                "read that code, and if you trust it pass trust_remote_code=True to "
                "Backbone.open, or --trust-remote-code to a command"
            )
            raise refusal(name, "it needs code of its own", remedy) from error
        remedy = "check the model's name or folder, and the connection"
        raise refusal(name, f"it cannot be loaded ({said:.400})", remedy) from error


def _published_config(name: str, revision: str | None) -> Path:
    hub = _library("huggingface_hub", name)
    with _loading(name):
        return Path(hub.hf_hub_download(name, "config.json", revision=revision))


@lru_cache(maxsize=64)  # So one process sees one revision, and asks for it once.
def _open_published(name: str, revision: str | None, trust: bool) -> Backbone:
    config = _published_config(name, revision)
    commit = config.parent.name  # The Hub's cache keeps a folder for each commit.
    return _described(Backbone(name, "", "", commit, False, trust), config)


def _open_folder(folder: Path, revision: str | None, trust: bool) -> Backbone:
    if not (folder / "config.json").is_file():
        raise refusal(str(folder), "it has no config.json, so no model", _SAVING)
    with _loading(str(folder)):
        files = {f.name: f.stat() for f in sorted(folder.glob("[!.]*")) if f.is_file()}
        stamps = [
            (n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in files.items()
        ]
        found = _folder_hash(folder, tuple(stamps))
    if revision not in (None, found):
        reason = f"its files have the hash {found}, not {revision}"
        raise refusal(str(folder), reason, "restore the model that was there")
    backbone = Backbone(str(folder), "", "", found, True, trust)
    return _described(backbone, folder / "config.json")


@lru_cache(maxsize=64)
def _folder_hash(folder: Path, stamps: tuple[tuple[Any, ...], ...]) -> str:
    content = hashlib.sha256()
    for name, size, *_ in stamps:
        content.update(ascii((name, size)).encode())
        with open(folder / name, "rb") as file:
            while block := file.read(1 << 20):
                content.update(block)
    return content.hexdigest()


def _described(backbone: Backbone, config_file: Path) -> Backbone:
    with _loading(backbone.name):
        config = json.loads(config_file.read_bytes())
        if "architecture" in config and "model_type" not in config:
            return _timm_description(backbone, config)
        return _transformers_description(backbone)


def _timm_description(backbone: Backbone, config: dict[str, Any]) -> Backbone:
    data = _library("timm.data", backbone.name).resolve_data_config(
        pretrained_cfg=config.get("pretrained_cfg", config)
    )
    return replace(
        backbone,
        library="timm",
        modality="image",
        image_size=tuple(data["input_size"][1:]),
        mean=tuple(data["mean"]),
        std=tuple(data["std"]),
        resize=data["interpolation"],
        crop=data["crop_mode"] == "center",
        crop_fraction=min(data["crop_pct"], 1.0),
    )


def _transformers_description(backbone: Backbone) -> Backbone:
    library = _library("transformers", backbone.name)
    backbone = replace(backbone, library="transformers")
    config = library.AutoConfig.from_pretrained(backbone.name, **backbone._source)
    own = getattr(config, "auto_map", ())
    kinds = {
        "image": library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        "text": library.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    }
    for modality, known in kinds.items():
        if type(config) in known or _CLASSIFIERS[modality] in own:
            backbone = replace(backbone, modality=modality)
            return _with_processor(backbone) if modality == "image" else backbone
    reason = f"transformers has no classifier for a model of type {config.model_type}"
    raise refusal(backbone.name, reason, "give a model for images or for text")


def image_processor(backbone: Backbone) -> Any:
    """Load the image processor of a model of transformers."""
    library = _library("transformers", backbone.name)
    with _loading(backbone.name), quietly(library):
        loader = library.AutoImageProcessor
        return loader.from_pretrained(backbone.name, **backbone._source)


def _with_processor(backbone: Backbone) -> Backbone:
    """Read the size, crop and normalisation that the model's image processor has."""
    rule = image_processor(backbone).to_dict()
    resized = rule["size"]
    final = (rule.get("do_center_crop") and rule.get("crop_size")) or resized
    height, width = (
        final.get(s) or final["shortest_edge"] for s in ("height", "width")
    )
    fraction = height / (resized.get("height") or resized["shortest_edge"])
    crop = bool(resized.get("shortest_edge"))
    if rule.get("crop_pct"):  # ConvNeXt's processor, which stretches large inputs.
        crop = height < 384
        fraction = rule["crop_pct"] if crop else 1.0
    white = 255 * rule["rescale_factor"] if rule.get("do_rescale") else 255
    mean: Sequence[float] = (0.0,) * 3
    std: Sequence[float] = (1.0,) * 3
    if rule.get("do_normalize"):
        mean, std = (
            value if isinstance(value, list | tuple) else (value,) * 3
            for value in (rule["image_mean"], rule["image_std"])
        )
    return replace(
        backbone,
        image_size=(height, width),
        mean=tuple(value / white for value in mean),
        std=tuple(value / white for value in std),
        resize=Image.Resampling(rule.get("resample", 3)).name.lower(),
        crop=crop,
        crop_fraction=min(fraction, 1.0),
    )


def _timm_classifier(backbone: Backbone, classes: int, size: Any) -> nn.Module:
    timm = _library("timm", backbone.name)
    name = f"hf-hub:{backbone.name}@{backbone.revision}"
    if backbone.local:
        name = f"local-dir:{backbone.name}"
    model = timm.create_model(name, pretrained=True, num_classes=classes)
    if size != backbone.image_size and model.pretrained_cfg.get("fixed_input_size"):
        # timm resamples the position embeddings while it loads them.
        return timm.create_model(
            name, pretrained=True, num_classes=classes, img_size=size
        )
    return model


def _transformers_classifier(backbone: Backbone, classes: int, size: Any) -> nn.Module:
    library = _library("transformers", backbone.name)
    with quietly(library):
        model, report = getattr(
            library, _CLASSIFIERS[backbone.modality]
        ).from_pretrained(
            backbone.name,
            num_labels=classes,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **backbone._source,
        )
    absent = len(report["missing_keys"]) + len(report["mismatched_keys"])
    if 2 * absent > len(model.state_dict()):
        reason = f"most of its weights do not fit {type(model).__name__}"
        raise refusal(backbone.name, reason, "give it the config.json of those weights")
    if backbone.modality == "text":
        if getattr(model.config, "pad_token_id", 0) is None:
            model.config.pad_token_id = backbone.tokenizer().pad_token_id
    elif (
        size != backbone.image_size
        and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    ):
        model.register_forward_pre_hook(_interpolate_positions, with_kwargs=True)
    return model


def _interpolate_positions(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return args, {"interpolate_pos_encoding": True, **kwargs}


@contextmanager
def quietly(transformers: Any) -> Iterator[None]:
    """Hide the progress bars, and the report that the head is new."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
