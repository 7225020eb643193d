"""The options of ``learn``, and the base that they choose for a new model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from avalanche_isolation._errors import (
    check_choice,
    check_count,
    raise_any,
    refusal,
    suggest,
)
from avalanche_isolation._files import user_path
from avalanche_isolation.benchmarks.options import MAX_IMAGE_SIZE, MAX_SEED
from avalanche_isolation.learner.folder.base import NETWORKS, Base, files_hash, sides
from avalanche_isolation.learner.folder.manifest import Manifest
from avalanche_isolation.models.backbones import Backbone

DEFAULT_BACKBONES = {
    "image": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}
_OBJECTIVES = ("classification", "generation")
_ANOTHER = "leave it out, or learn into another folder"


@dataclass(frozen=True, kw_only=True)
class LearnOptions:
    """The checked options of :meth:`Learner.learn`, and those of its ``Learner``.

    :param progress: The ``style`` of :class:`ProgressDisplay`.
    """

    backbone: Any
    image_size: Any
    objective: str | None
    max_length: int | None
    max_answer_length: int | None
    epochs: int | None
    train_limit: int | None
    seed: int
    text_column: str | None
    label_column: str | None
    skip_unreadable: bool
    replace: bool
    jobs: int | None
    progress: str | None
    device: str
    trust_remote_code: bool

    def __post_init__(self) -> None:
        counts = "epochs", "train_limit", "jobs", "max_length", "max_answer_length"
        size = () if self.image_size is None else set(sides(self.image_size))
        raise_any(
            *(check_count(k, n) for k in counts if (n := getattr(self, k)) is not None),
            *(check_count("image_size", side, 1, MAX_IMAGE_SIZE) for side in size),
            check_count("seed", self.seed, 0, MAX_SEED),
            check_choice("objective", self.objective or _OBJECTIVES[0], _OBJECTIVES),
        )

    def new_base(self, modality: str) -> Base:
        """The base of a new model: the ``backbone``, or the default for its inputs."""
        generates = self.objective == "generation"
        if generates and self.backbone in (None, *NETWORKS):
            remedy = "pass backbone= with one, such as google-t5/t5-small"
            raise refusal("backbone", "generation needs a language model", remedy)
        if self.backbone is None and find_spec("transformers") is None:
            remedy = 'run pip install "avalanche_isolation[pretrained]"'
            remedy += ", or pass backbone=cnn" if modality == "image" else ""
            raise refusal("backbone", "the default one needs transformers", remedy)
        name = DEFAULT_BACKBONES[modality] if self.backbone is None else self.backbone
        if name in NETWORKS:
            return Base.of_network(name, self.image_size, {})
        if isinstance(name, str) and "/" not in name and not user_path(name).exists():
            remedy = f"give OWNER/NAME or a folder, or {suggest(name, NETWORKS)}"
            raise refusal("backbone", f"{name!r} is unknown", remedy)
        backbone = self._open(name)
        if backbone.fixed_length and self.max_length:  # It need not pad beyond that.
            backbone = replace(backbone, max_length=self.max_length)
        return Base.of_backbone(backbone, self.image_size, generates)

    def check_against(self, manifest: Manifest) -> None:
        """Refuse options that the model's first task has settled otherwise."""
        base, name = manifest.base, self.backbone
        if manifest.method != ("grapa-plus" if base.kind == "network" else "graft"):
            reason = f"learn does not continue {manifest.method} on {base.name}"
            raise refusal("model", reason, "learn into another folder")
        if self.objective not in (None, base.objective):
            raise refusal("objective", f"the model is for {base.objective}", _ANOTHER)
        if self.max_answer_length and not manifest.generates:
            raise refusal("max_answer_length", "it is for generation", "leave it out")
        for option in "image_size", "max_length", "max_answer_length":
            asked, own = getattr(self, option), manifest.preprocessing.get(option)
            if asked is not None and sides(asked) != sides(own):
                other = f"the model's is {own}, not {asked}"
                reason = other if own else f"the model reads {base.modality}s"
                raise refusal(option, reason, _ANOTHER)
        pinned = base.name, f"{base.name}@{base.revision}"
        if name is None or (name in pinned and not user_path(name).is_dir()):
            return
        if name not in NETWORKS and (user_path(name).is_dir() or "@" in str(name)):
            # With the model's own pooling, which decides the files that are hashed.
            given = replace(self._open(name), pooling=base.options.get("pooling", ()))
            pin = files_hash(given) if given.local else given.revision
            if pin == (base.sha256 if given.local else base.revision):
                return
            name = f"{name} ({pin[:12]})"
        elif name == base.name:
            return
        reason = f"the model is built on {base}, not on {name}"
        raise refusal("backbone", reason, _ANOTHER)

    def _open(self, name: Any) -> Backbone:
        revision, trust = None, self.trust_remote_code
        if isinstance(name, str) and "@" in name and not user_path(name).exists():
            name, _, revision = name.rpartition("@")
        return Backbone.open(name, revision=revision, trust_remote_code=trust)
