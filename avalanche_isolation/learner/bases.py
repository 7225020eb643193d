"""A model folder's base: pinning it, and building it again."""

from __future__ import annotations

import inspect
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import atomic_path, file_hash
from avalanche_isolation.benchmarks.sources.source import digest
from avalanche_isolation.experiments.protocol.catalog import MODELS
from avalanche_isolation.learner import weight_files
from avalanche_isolation.learner.folder import Writer
from avalanche_isolation.learner.manifest import COPY, DRAWN, Base, Manifest
from avalanche_isolation.models import networks
from avalanche_isolation.models.backbones import Backbone
from avalanche_isolation.models.backbones.building import module_weights
from avalanche_isolation.models.backbones.files import MODULES, SETTINGS
from avalanche_isolation.subnets.modules import named_tensors, overwrite

#: This package's networks that classify. They start at random.
NETWORKS = tuple(name for name in MODELS if name != "unet")
DEFAULTS = {
    "image": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}

_COPIED = (*SETTINGS, ".safetensors", ".bin")
_USUAL_WEIGHTS = {"model.safetensors", "pytorch_model.bin"}
_TIMM_WEIGHTS = (".pth", ".pth.tar")  # timm loads these if it finds no usual ones.
_PINS = ("name", "modality", "revision", "local", "trust_remote_code")


@dataclass(frozen=True)
class Origin:
    """A base, and all that another process needs to build it.

    :param backbone: ``None`` for one of :data:`NETWORKS`.
    :param image_size: That of the inputs, if it is not the base's own.
    :param drawn: The tensors that the backbone's files lack, such as a new pooling
        layer's. They are stored, since another release would draw other values.
    :param built: The backbone's network, once this process has built it.
    """

    base: Base
    backbone: Backbone | None
    image_size: Any = None
    channels: int = 3
    drawn: Mapping[str, Tensor] = field(default_factory=dict)
    built: list[nn.Module] = field(default_factory=list, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"built": []}  # Its files are faster than a pipe.

    @classmethod
    def of(cls, path: Path, manifest: Manifest, trust: bool) -> Origin:
        """The base of the model folder at ``path``."""
        base, given = manifest.base, manifest.preprocessing
        size, channels = given.get("image_size"), given.get("channels", 3)
        if base.kind == "network":
            return cls(base, None, size, channels)
        local = base.kind == "copied"
        options: dict[str, Any] = {
            key: _as_tuples(value)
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
        """The network, with a head of no meaning. Copy a backbone's to change it."""
        if self.backbone is None:
            return self._own_network()
        if not self.built:
            self.check_files()  # Before the library says less of the same fault.
            network = self.backbone.classifier(self.base.outputs, self.image_size)
            overwrite(network, self.drawn)
            self.built.append(network)
        return self.built[0]

    def gives_network_of(self, other: Origin) -> bool:
        """Whether the two would build the same network."""
        own = self.backbone and self.backbone.image_size
        first, second = (sides(each.image_size or own) for each in (self, other))
        return self.base.same_as(other.base) and first == second

    def check_files(self) -> None:
        """Refuse a backbone whose files are not those that were pinned."""
        backbone = self.backbone
        if backbone and (found := files_hash(backbone)) != self.base.sha256:
            raise refusal(
                str(backbone.located().home),
                f"these are not the files of {self.base}, which the tasks were learned "
                f"on: their hash is {found[:12]}, not {self.base.sha256[:12]}",
                "restore them from another copy of the model's folder"
                if backbone.local
                else "delete this folder, to fetch them again",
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
    backbone.located().with_weights(ask=True)  # Those that any machine would fetch.
    outputs = Base.model_fields["outputs"].default
    network, missing = backbone.build(outputs, image_size)
    drawn = {
        name: tensor.detach()
        for name, tensor in named_tensors(network).items()
        # Neither the head, nor what starts as a constant.
        if name in missing and tensor.unique().numel() > 1 and len(tensor) != outputs
    }
    options = {
        each.name: value
        for each in fields(backbone)
        if each.name not in _PINS
        and (value := vars(backbone)[each.name]) != each.default
    }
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
    return replace(
        with_drawn(Origin(base, backbone, image_size), drawn), built=[network]
    )


def with_drawn(origin: Origin, drawn: Mapping[str, Tensor]) -> Origin:
    """The origin with these values for the tensors that its files lack."""
    stamp = weight_files.stamped({"tensors": drawn})["id"] if drawn else None
    base = origin.base.model_copy(update={"drawn": stamp})
    return replace(origin, base=base, drawn=drawn, built=[])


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
    """Hash a published model's weights, or all that is copied of a folder."""
    return digest([(n, file_hash(file)) for n, file in _pinned_files(backbone).items()])


def _copy(backbone: Backbone | None, target: Path) -> None:
    assert backbone is not None
    for name, file in _pinned_files(backbone).items():
        with atomic_path(target / name) as temporary:
            shutil.copyfile(file, temporary)
