"""Finding a model's files: in a folder, in the Hub's cache, or else on the Hub.

The libraries are only ever given a folder. Given a name, they ask the Hub about files
that are on disk, and transformers starts a thread that converts ``.bin`` weights.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from avalanche_isolation.models.backbones.libraries import library, loading

#: How the files of configurations and tokenizers end.
SETTINGS = (".json", ".txt", ".model", ".spm", ".codes", ".tiktoken", ".jinja")
#: The files of sentence-transformers' modules after the encoder, as in 2_Dense/.
MODULES = "[1-9]_*/*"
# The best format first. A published model may have variants, such as model.fp16.*.
_WEIGHTS = (
    ("model.safetensors", "model-*.safetensors"),
    ("pytorch_model.bin", "pytorch_model-*.bin"),
)
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm", "*.tiktoken")
_CONNECTION = "check the model's name or folder, and the connection"


@dataclass(frozen=True)
class Files:
    """The files of a model, on disk.

    :param name: The published name, or the folder's path.
    :param trust: Whether the model's own code may be fetched and run.
    """

    name: str
    folder: Path
    local: bool
    trust: bool = False

    @classmethod
    def fetched(cls, name: str, revision: str | None, trust: bool) -> Files:
        """Ask the Hub for a model's settings, without its weights.

        If the Hub is out of reach, those in its cache serve.
        """
        wanted = [f"*{end}" for end in (*SETTINGS, *[".py"] * trust)]
        with _no_progress_bars(library("huggingface_hub.utils", name)):
            folder = _snapshot(name, revision, [*wanted, MODULES])
        return cls(name, folder, False, trust)

    @classmethod
    def cached(cls, name: str, revision: str | None, trust: bool) -> Files:
        """Like :meth:`fetched`, with no request if the settings are on disk."""
        hub = library("huggingface_hub", name)
        with suppress(OSError, ValueError):  # It is not in the cache.
            folder = hub.snapshot_download(
                name, revision=revision, allow_patterns=[], local_files_only=True
            )
            if (files := cls(name, Path(folder), False, trust))._has_settings():
                return files
        return cls.fetched(name, revision, trust)

    def with_weights(self, *, ask: bool = False) -> Files:
        """Download a published model's weights, if they are not on disk.

        :param ask: Do so also if they are there only in a lesser format than the best.
        """
        if self.local or self._has_weights(_WEIGHTS[:1] if ask else _WEIGHTS):
            return self
        for patterns in _WEIGHTS:
            _snapshot(self.name, self.folder.name, list(patterns))
            if self._has_weights([patterns]):
                break
        return self

    def json(self, path: str) -> Any:
        """The content of one of the files; empty if there is none."""
        file = self.folder / path
        return json.loads(file.read_bytes()) if file.is_file() else {}

    def load(self, loader: Any, **options: Any) -> Any:
        """Call ``from_pretrained`` of a class of transformers."""
        return loader.from_pretrained(
            str(self.folder), trust_remote_code=self.trust, **options
        )

    @property
    def home(self) -> Path:
        """What holds the data. A commit's folder in the cache has only links to it."""
        return self.folder if self.local else self.folder.parents[1]

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Refuse the model if the block cannot read these files."""
        again = f"if its files are damaged, delete {self.home} to fetch them again"
        with loading(self.name, "check the folder's files" if self.local else again):
            yield

    def _has(self, *patterns: str) -> bool:
        return any(f.is_file() for p in patterns for f in self.folder.glob(p))

    def _has_settings(self) -> bool:
        config = self.json("config.json")
        inputs = is_timm(config) or self._has("*processor_config.json", *_VOCABULARIES)
        code = not (self.trust and "auto_map" in config) or self._has("*.py")
        return bool(config) and inputs and code

    def _has_weights(self, formats: Any) -> bool:
        for whole, _ in formats:
            shards = self.json(f"{whole}.index.json").get("weight_map", {}).values()
            if self._has(whole) or (shards and all(map(self._has, set(shards)))):
                return True
        return False


def is_timm(config: dict[str, Any]) -> bool:
    """Whether a ``config.json`` is one of timm's."""
    return "architecture" in config and "model_type" not in config


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    hub = library("huggingface_hub", name)
    with loading(name, _CONNECTION):
        folder = hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["[!1-9]*/*"],  # Such as onnx/, or logs of its training.
        )
    return Path(folder)


@contextmanager
def _no_progress_bars(utils: Any) -> Iterator[None]:
    """The Hub's client draws one even if every file is on disk."""
    if shown := not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            utils.enable_progress_bars()


def folder_hash(folder: Path) -> str:
    """The SHA-256 of a folder's files, and of those of its modules."""
    found = sorted([*folder.glob("[!.]*"), *folder.glob(MODULES)])
    files = {f.relative_to(folder).as_posix(): f.stat() for f in found if f.is_file()}
    stamps = [(n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in files.items()]
    return _hash(folder, tuple(stamps))


@lru_cache(maxsize=64)
def _hash(folder: Path, stamps: tuple[tuple[Any, ...], ...]) -> str:
    content = hashlib.sha256()
    for name, size, *_ in stamps:
        content.update(ascii((name, size)).encode())
        with open(folder / name, "rb") as file:
            while block := file.read(1 << 20):
                content.update(block)
    return content.hexdigest()
