"""``Backbone``: a pretrained model, and the inputs that it expects."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from avalanche_isolation._errors import check_count, raise_any, refusal
from avalanche_isolation._files import user_path
from avalanche_isolation.models.backbones import building, images, text
from avalanche_isolation.models.backbones.files import Files, folder_hash, is_timm
from avalanche_isolation.models.backbones.libraries import SAVING, library
from avalanche_isolation.models.backbones.pooling import PooledClassifier

_MERGING = (
    "merge it into its base with peft's merge_and_unload(), and save that model and "
    "its tokenizer or image processor to a new folder"
)


@dataclass(frozen=True)
class Backbone:
    """A pretrained model, and the inputs that it expects. Get one from :meth:`open`.

    Images are prepared as its own processor does, and text as sentence-transformers
    does. A text model without that library's files gives the mean of its tokens, or its
    last token if it is causal. A trained classifier keeps its own pooling, and e5 gets
    the prefix ``"query: "``. Below its own image size, DINOv2's position embeddings are
    averaged down, since its library's sampling costs much accuracy there.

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
    :param crop_fraction: The share of each resized side that is kept.
    :param crop_rounding: How half a pixel of margin is rounded: ``"down"``, or to
        ``"even"``. With ``None`` the image is cropped first, between pixels.
    :param channel_order: ``"RGB"`` or ``"BGR"``.
    :param smooth_positions: For images below its own size, its position embeddings are
        averaged down, and not sampled as its library would.
    :param max_length: The tokens of a text that it reads by default.
    :param token_limit: The most that it can read.
    :param prompt: What is put before each text.
    :param lowercase: Whether texts are put in lower case before the tokenizer.
    :param padding_side: The side on which padding leaves a text's answer as it is.
    :param fixed_length: Its answers depend on the padding all the same, so the network
        pads every text to ``max_length``.
    :param pooling: How its tokens become one embedding, such as ``("mean",)``. With
        none, the classifier is that of transformers, which has its own way.
    :param unpooled_tokens: How many tokens of the prompt are left out of the pooling.
    :param layers: The kind and the folder of each module after the pooling.
    :param embedding_width: How much of the embedding is kept, if not all.
    """

    # A model folder stores these fields. An absent one means the default given here,
    # which is how version 1 of that format read every model.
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
    crop_rounding: str | None = None
    channel_order: str = "RGB"
    max_length: int | None = None
    token_limit: int | None = None
    prompt: str = ""
    lowercase: bool = False
    padding_side: str | None = None
    fixed_length: bool = False
    pooling: tuple[str, ...] = ()
    unpooled_tokens: int = 0
    layers: tuple[tuple[str, str], ...] = ()
    embedding_width: int | None = None
    smooth_positions: bool = False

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
        """Build a classifier in float32, with the model's weights.

        It is the library's own for images, and for a model that was trained to classify
        text. Any other text model gets a linear head on its embedding. Weights that the
        model lacks, such as a new head, come from ``seed``.

        :param image_size: The size of the inputs, if it is not the model's own.
        """
        return self.build(num_classes, image_size, seed).network

    def build(self, classes: int, image_size: Any, seed: int = 0) -> building.Built:
        """Like :meth:`classifier`, with the names of the tensors that its files lack.

        :meta private:
        """
        raise_any(check_count("num_classes", classes))
        size = image_size or self.image_size
        size = (size, size) if isinstance(size, int) else size and tuple(size)
        build = building.library_classifier
        if self.library == "timm":
            build = building.timm_classifier
        elif self.pooling:
            build = building.pooled_classifier
        files = self.located().with_weights()
        with files.loading(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            built = build(self, files, int(classes), size)
        built.network.float()
        return built

    def tokenizer(self) -> Any:
        """Load a text model's tokenizer. It does not add the ``prompt``.

        If it has no padding token, it pads with its end-of-text token.
        """
        if self.modality != "text":
            reason = "it is a model for images, and has no tokenizer"
            raise refusal(self.name, reason, "give a model for text")
        tokenizer = text.tokenizer_of(self.located())
        tokenizer.padding_side = self.padding_side or tokenizer.padding_side
        tokenizer.model_max_length = self.token_limit or tokenizer.model_max_length
        return tokenizer

    def files(self) -> Path:
        """Its own folder, or the one to which it is downloaded."""
        return self.located().folder

    def located(self) -> Files:
        """Its files. Those that are on disk cause no request.

        :meta private:
        """
        if self.local:
            return Files(self.name, Path(self.name), True, self.trust_remote_code)
        files = Files.cached(self.name, self.revision, self.trust_remote_code)
        weighted = [path for kind, path in self.layers if kind != "Normalize"]
        if all(building.module_weights(files.folder / p).exists() for p in weighted):
            return files
        return Files.fetched(self.name, self.revision, self.trust_remote_code)


def network_for(network: nn.Module, stored_names: Iterable[str]) -> nn.Module:
    """The network that a file was trained on, given one that was just built for it.

    Up to 0.2.0, every text backbone gave transformers' own classifier. For such a file
    that one is built, and otherwise ``network`` is returned.

    :param stored_names: The names of the network's tensors in the file.
    """
    if not isinstance(network, PooledClassifier):
        return network
    if any(name.startswith("encoder.") for name in stored_names):
        return network
    earlier = replace(network.backbone, pooling=(), layers=(), fixed_length=False)
    head = network.classifier
    return earlier.classifier(head.out_features).to(head.weight).train(network.training)


@lru_cache(maxsize=64)  # So one process sees one revision, and asks for it once.
def _open_published(name: str, revision: str | None, trust: bool) -> Backbone:
    files = Files.fetched(name, revision, trust)
    _check_model(files)
    return _described(files, files.folder.name)  # The cache has a folder a commit.


def _open_folder(folder: Path, revision: str | None, trust: bool) -> Backbone:
    _check_model(files := Files(str(folder), folder, True, trust))
    with files.loading():
        found = folder_hash(folder)
    if revision not in (None, found):
        reason = f"its files have the hash {found}, not {revision}"
        raise refusal(str(folder), reason, "restore the model that was there")
    return _described(files, found)


def _check_model(files: Files) -> None:
    if (files.folder / "config.json").is_file():
        return
    if (files.folder / "adapter_config.json").is_file():
        raise refusal(files.name, "it is a PEFT adapter, and no whole model", _MERGING)
    remedy = SAVING if files.local else "give a model of timm or transformers"
    raise refusal(files.name, "it has no config.json, so no model", remedy)


def _described(files: Files, revision: str) -> Backbone:
    pins = revision, files.local, files.trust
    with files.loading():
        if is_timm(files.json("config.json")):
            found = images.describe_timm(files)
            return Backbone(files.name, "timm", "image", *pins, **found)
        config = files.load(library("transformers", files.name).AutoConfig)
        if (modality := _modality(files, config)) == "image":
            found = images.describe_processor(files)
            found["smooth_positions"] = config.model_type == "dinov2"
        else:
            found = text.describe_text(files, config)
        return Backbone(files.name, "transformers", modality, *pins, **found)


def _modality(files: Files, config: Any) -> str:
    transformers = library("transformers", files.name)
    own = getattr(config, "auto_map", None) or ()
    kinds = {
        "image": transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        "text": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    }
    for modality, known in kinds.items():
        if type(config) in known or building.CLASSIFIERS[modality] in own:
            return modality
    writers = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    )
    writes = "AutoModelForCausalLM" in own or any(type(config) in w for w in writers)
    if writes or files.json("modules.json"):
        return "text"
    reason = f"transformers has no classifier for a model of type {config.model_type}"
    raise refusal(files.name, reason, "give a model for images or for text")
