"""A model folder's base: pinning it, and building it again."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import file_hash
from avalanche_isolation.benchmarks.sources.source import digest
from avalanche_isolation.experiments.protocol.catalog import MODELS
from avalanche_isolation.learner.folder.manifest import COPY, DRAWN, BaseEntry, Manifest
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import read_tree, with_id
from avalanche_isolation.models import networks
from avalanche_isolation.models.backbones import Backbone
from avalanche_isolation.models.backbones.building import module_weights
from avalanche_isolation.models.backbones.files import MODULES, SETTINGS
from avalanche_isolation.models.sequences.networks import language_model
from avalanche_isolation.subnets.modules import named_tensors, overwrite

#: This package's networks that classify. They start at random.
NETWORKS = tuple(name for name in MODELS if name != "unet")
#: The keys of a backbone's ``options`` in ``model.json``, which ``Backbone`` takes.
OPTIONS = (
    *("library", "image_size", "mean", "std", "resize", "crop", "crop_fraction"),
    *("crop_rounding", "channel_order", "max_length", "token_limit", "prompt"),
    *("lowercase", "padding_side", "fixed_length", "pooling", "unpooled_tokens"),
    *("layers", "embedding_width", "smooth_positions"),
)

_COPIED = (*SETTINGS, ".safetensors", ".bin")
_USUAL_WEIGHTS = {"model.safetensors", "pytorch_model.bin"}
_TIMM_WEIGHTS = (".pth", ".pth.tar")  # timm loads these if it finds no usual ones.


@dataclass(frozen=True)
class Base:
    """The network on which tasks are learned, as any process can build it.

    :param backbone: ``None`` for one of :data:`NETWORKS`.
    :param image_size: That of the inputs, if it is not the base's own.
    :param drawn: The tensors that the backbone's files lack, such as a new pooling
        layer's. They are stored, since another release would draw other values.
    :param loaded: The backbone's network and tokenizer, once this process has them.
    """

    entry: BaseEntry
    backbone: Backbone | None
    image_size: Any = None
    channels: int = 3
    drawn: Mapping[str, Tensor] = field(default_factory=dict)
    loaded: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaded": {}}  # Loading again is faster than pickling.

    @classmethod
    def read(cls, path: Path, manifest: Manifest, trust: bool) -> Base:
        """The base of the model folder at ``path``."""
        entry, given = manifest.base, manifest.preprocessing
        size, channels = given.get("image_size"), given.get("channels", 3)
        if entry.kind == "network":
            return cls(entry, None, size, channels)
        local, options = entry.kind == "copied", entry.options
        backbone = Backbone(
            str((path / COPY).resolve()) if local else entry.name,
            modality=entry.modality,
            revision=entry.revision,
            local=local,
            trust_remote_code=trust,
            **{key: _as_tuples(options[key]) for key in OPTIONS if key in options},
        )
        drawn = read_tree(path / DRAWN, entry.drawn)["tensors"] if entry.drawn else {}
        return cls(entry, backbone, size, channels, drawn)

    @classmethod
    def of_network(cls, name: str, image_size: Any, options: Mapping[str, Any]) -> Base:
        """One of :data:`NETWORKS`, with arguments beyond those of its name."""
        options = {**MODELS[name].defaults, **options}
        entry = BaseEntry(name=name, kind="network", options=options)
        return cls(entry, None, image_size)

    @classmethod
    def of_backbone(
        cls, backbone: Backbone, image_size: Any, generates: bool = False
    ) -> Base:
        """Pin a backbone, which downloads it."""
        if backbone.local and backbone.trust_remote_code:
            reason = (
                "a model folder holds no code, so it cannot take a copy of this model"
            )
            remedy = "leave out trust_remote_code, or give the model's published name"
            raise refusal(backbone.name, reason, remedy)
        backbone.located().with_weights(ask=True)  # Those that any machine would fetch.
        options = {
            key: value
            for key in OPTIONS
            if (value := getattr(backbone, key)) != getattr(Backbone, key, None)
        }
        entry = BaseEntry(
            name=Path(backbone.name).name if backbone.local else backbone.name,
            kind="copied" if backbone.local else "published",
            modality="text" if backbone.modality == "text" else "image",
            revision="" if backbone.local else backbone.revision,
            sha256=files_hash(backbone),
            options=json.loads(json.dumps(options)),
            objective="generation" if generates else "classification",
        )
        if generates:
            network = language_model(backbone).network
            return cls(entry, backbone, loaded={"network": network})
        network, missing = backbone.build(entry.outputs, image_size)
        drawn = {
            name: tensor.detach()
            for name, tensor in named_tensors(network).items()
            # Neither what starts as a constant, nor the head.
            if name in missing
            and tensor.unique().numel() > 1
            and len(tensor) != entry.outputs
        }
        base = cls(entry, backbone, image_size).with_drawn(drawn)
        return replace(base, loaded={"network": network})

    @property
    def route(self) -> Literal["layers", "head"]:
        """What the routes of a new folder on it read."""
        return "layers" if self.backbone is None else "head"

    def with_drawn(self, drawn: Mapping[str, Tensor]) -> Base:
        """The base with these values for the tensors that its files lack."""
        file_id = with_id({"tensors": drawn})["id"] if drawn else None
        entry = self.entry.model_copy(update={"drawn": file_id})
        return replace(self, entry=entry, drawn=drawn, loaded={})

    def reusing(self, other: Base | None) -> Base:
        """The base with what ``other`` has loaded, if both give the same network."""
        if other is None or not self.entry.same_as(other.entry):
            return self
        usual = self.backbone and self.backbone.image_size
        same = sides(self.image_size or usual) == sides(other.image_size or usual)
        return replace(self, loaded=other.loaded) if same else self

    def network(self) -> nn.Module:
        """The network, with an untrained head. Copy a backbone's to change it."""
        if self.backbone is None:
            return self._own_network()
        if "network" not in self.loaded:
            self.check_files()  # Our message for a damaged file beats the library's.
            if self.entry.objective == "generation":
                network = language_model(self.backbone).network
            else:
                network = self.backbone.classifier(self.entry.outputs, self.image_size)
            overwrite(network, self.drawn)
            self.loaded["network"] = network
        return self.loaded["network"]

    def tokenizer(self) -> Any:
        """The backbone's tokenizer, or ``None`` for images."""
        if self.backbone is None or self.entry.modality != "text":
            return None
        if "tokenizer" not in self.loaded:
            self.loaded["tokenizer"] = self.backbone.tokenizer()
        return self.loaded["tokenizer"]

    def check_files(self) -> None:
        """Refuse a backbone whose files are not those that were pinned."""
        backbone, entry = self.backbone, self.entry
        if backbone and (found := files_hash(backbone)) != entry.sha256:
            raise refusal(
                str(backbone.located().home),
                f"these are not the files of {entry}, which the tasks were learned "
                f"on: their hash is {found[:12]}, not {entry.sha256[:12]}",
                "restore them from another copy of the model's folder"
                if backbone.local
                else "delete this folder, to fetch them again",
            )

    def commit(self, folder: ModelFolder, manifest: Manifest, trees: list[Any]) -> None:
        """Commit to a folder that may be new, and so lack the files of its base."""
        drawn = {"tensors": self.drawn, "id": self.entry.drawn}
        copied = (
            _pinned_files(self.backbone)
            if self.backbone and self.backbone.local
            else {}
        )
        folder.commit(manifest, [*trees, drawn], copied)

    def _own_network(self) -> nn.Module:
        if self.entry.name not in NETWORKS:
            reason = "this release has no such network"
            raise refusal(str(self.entry), reason, "upgrade avalanche_isolation")
        factory = getattr(networks, MODELS[self.entry.name].target.partition(":")[2])
        given = self.entry.options | {
            "num_classes": self.entry.outputs,
            "in_channels": self.channels,
            "image_size": _as_tuples(self.image_size),
        }
        known = inspect.signature(factory).parameters
        given = {k: v for k, v in given.items() if k in known and v is not None}
        return factory(**given)


def sides(size: Any) -> list[Any]:
    """The height and the width, of one number or two."""
    return list(size) if isinstance(size, list | tuple) else [size, size]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _pinned_files(backbone: Backbone) -> dict[str, Path]:
    folder = backbone.located().with_weights().folder
    if backbone.local:
        found = [*folder.glob("[!.]*")]
        usual = backbone.library != "timm" or _USUAL_WEIGHTS & {f.name for f in found}
        found += folder.glob(MODULES) if backbone.pooling else []
        ends = _COPIED if usual else (*_COPIED, *_TIMM_WEIGHTS)
        found = [file for file in found if file.name.endswith(ends)]
    else:  # Which other files are downloaded depends on what else has used the model.
        found = [*folder.glob("model*.safetensors")]
        found = found or [*folder.glob("pytorch_model*.bin")]
        found += [module_weights(folder / path) for _, path in backbone.layers]
    files = {f.relative_to(folder).as_posix(): f for f in found if f.is_file()}
    return dict(sorted(files.items()))


def files_hash(backbone: Backbone) -> str:
    """Hash a published model's weights, or all that is copied of a folder.

    A chat template does not count, since a model stores what it uses of that.
    """
    files = _pinned_files(backbone).items()
    return digest([(n, file_hash(f)) for n, f in files if f.suffix != ".jinja"])
