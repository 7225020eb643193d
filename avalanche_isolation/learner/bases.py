"""A model folder's base: pinning it, and building it again."""

from __future__ import annotations

import inspect
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import atomic_path
from avalanche_isolation.benchmarks.sources.source import digest, file_hash
from avalanche_isolation.experiments.protocol.catalog import MODELS
from avalanche_isolation.learner import weight_files
from avalanche_isolation.learner.folder import Writer
from avalanche_isolation.learner.manifest import COPY, DRAWN, Base, Manifest
from avalanche_isolation.models import networks
from avalanche_isolation.models.backbones import Backbone
from avalanche_isolation.subnets.modules import named_tensors, overwrite

#: This package's networks that classify. They start at random.
NETWORKS = tuple(name for name in MODELS if name != "unet")
DEFAULTS = {
    "image": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}

_COPIED = (".json", ".safetensors", ".bin", ".txt", ".model", ".codes", ".tiktoken")
_PINS = ("name", "modality", "revision", "local", "trust_remote_code")


@dataclass(frozen=True)
class Origin:
    """A base, and all that another process needs to build it.

    :param backbone: ``None`` for one of :data:`NETWORKS`.
    :param image_size: That of the inputs, if it is not the base's own.
    :param drawn: The tensors that the backbone's files lack, such as a new pooling
        layer's. They are stored, since another release would draw other values.
    """

    base: Base
    backbone: Backbone | None
    image_size: Any = None
    channels: int = 3
    drawn: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path, manifest: Manifest, trust: bool) -> Origin:
        """The base of the model folder at ``path``."""
        base, given = manifest.base, manifest.preprocessing
        size, channels = given.get("image_size"), given.get("channels", 3)
        if base.kind == "network":
            return cls(base, None, size, channels)
        local = base.kind == "copied"
        options: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in base.options.items()
            if key in Backbone.__annotations__ and key not in _PINS
        }
        backbone = Backbone(
            str((path / COPY).resolve()) if local else base.name,
            modality=base.modality,
            revision=base.revision,
            local=local,
            trust_remote_code=trust,
            **options,
        )
        drawn = base.drawn and weight_files.read(path / DRAWN, base.drawn)["tensors"]
        return cls(base, backbone, size, channels, drawn or {})

    def build(self) -> nn.Module:
        """The network, with a head of no meaning."""
        if self.backbone is None:
            return self._own_network()
        if self.backbone.local:  # Before the library says less of the same fault.
            self.check_files()
        network = self.backbone.classifier(self.base.outputs, self.image_size)
        if not self.backbone.local:
            self.check_files()
        overwrite(network, self.drawn)
        return network

    def check_files(self) -> None:
        """Refuse a backbone whose files are not those that were pinned."""
        backbone = self.backbone
        if backbone and (found := files_hash(backbone)) != self.base.sha256:
            raise refusal(
                str(backbone.files()),
                f"these are not the files of {self.base}, which the tasks were learned "
                f"on: their hash is {found[:12]}, not {self.base.sha256[:12]}",
                "restore them"
                if backbone.local
                else "delete them, to fetch them again",
            )

    def _own_network(self) -> nn.Module:
        if self.base.name not in NETWORKS:
            reason = "this release has no such network"
            raise refusal(str(self.base), reason, "upgrade avalanche_isolation")
        factory = getattr(networks, MODELS[self.base.name].target.partition(":")[2])
        size = self.image_size or 32
        given = self.base.options | {
            "num_classes": self.base.outputs,
            "in_channels": self.channels,
            "image_size": size if isinstance(size, int) else tuple(size),
        }
        known = inspect.signature(factory).parameters
        return factory(**{key: value for key, value in given.items() if key in known})

    def writers(self) -> dict[str, Writer]:
        """What writes the base's share of a model folder."""
        drawn = weight_files.writer(weight_files.stamped({"tensors": self.drawn}))
        return {DRAWN: drawn, COPY: partial(_copy, self.backbone)}


def network_origin(name: str, image_size: Any, options: Mapping[str, Any]) -> Origin:
    """One of :data:`NETWORKS`, with arguments beyond those that its name implies."""
    options = {**MODELS[name].defaults, **options}
    return Origin(Base(name=name, kind="network", options=options), None, image_size)


def backbone_origin(backbone: Backbone, image_size: Any) -> Origin:
    """Pin a backbone, which downloads it."""
    if backbone.local and backbone.trust_remote_code:
        reason = "a model folder holds no code, so it cannot take a copy of this model"
        remedy = "leave out trust_remote_code, or give the model's published name"
        raise refusal(backbone.name, reason, remedy)
    # What differs with the seed is not in its files, and with the width is the head.
    network = backbone.classifier(2, image_size)
    other = named_tensors(backbone.classifier(3, image_size, seed=1))
    drawn = {
        name: tensor.detach()
        for name, tensor in named_tensors(network).items()
        if tensor.shape == other[name].shape and not tensor.equal(other[name])
    }
    options = {k: v for k, v in asdict(backbone).items() if k not in _PINS}
    base = Base.model_validate(
        {
            "name": Path(backbone.name).name if backbone.local else backbone.name,
            "kind": "copied" if backbone.local else "published",
            "modality": backbone.modality,
            "revision": "" if backbone.local else backbone.revision,
            "sha256": files_hash(backbone),
            "options": json.loads(json.dumps(options)),
        }
    )
    return with_drawn(Origin(base, backbone, image_size), drawn)


def with_drawn(origin: Origin, drawn: Mapping[str, Tensor]) -> Origin:
    """The origin with these values for the tensors that its files lack."""
    stamp = weight_files.stamped({"tensors": drawn})["id"] if drawn else None
    base = origin.base.model_copy(update={"drawn": stamp})
    return replace(origin, base=base, drawn=drawn)


def _pinned_files(backbone: Backbone) -> list[Path]:
    folder = backbone.files()
    if backbone.local:
        found = [file for file in folder.glob("[!.]*") if file.suffix in _COPIED]
    else:  # Which other files are downloaded depends on what else has used the model.
        found = [*folder.glob("model*.safetensors")]
        found = found or [*folder.glob("pytorch_model*.bin")]
    return sorted(filter(Path.is_file, found), key=lambda file: file.name)


def files_hash(backbone: Backbone) -> str:
    """Hash a published model's weights, or all that is copied of a folder."""
    return digest([(file.name, file_hash(file)) for file in _pinned_files(backbone)])


def _copy(backbone: Backbone | None, target: Path) -> None:
    assert backbone is not None
    for file in _pinned_files(backbone):
        with atomic_path(target / file.name) as temporary:
            shutil.copyfile(file, temporary)
