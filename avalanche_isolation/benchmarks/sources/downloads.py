"""Fetching a known source so that a failure leaves nothing behind."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from torchvision.datasets.utils import download_url, extract_archive

from ..._files import file_hash


def fetch(download: Callable[[Path], object], root: Path, paths: Sequence[str]) -> None:
    """Download into a hidden folder, then move in the ``paths`` that ``root`` lacks."""
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=root) as stage:
        download(Path(stage))
        for path in paths:
            if not (root / path).exists():
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                Path(stage, path).rename(root / path)


def download_checked(files: dict[str, str], folder: Path) -> None:
    """Download ``{url: MD5 or SHA-256}``, and unpack each ZIP file once it matches."""
    for url, expected in files.items():
        path = folder / url.rpartition("/")[2]
        download_url(url, folder, path.name)
        if file_hash(path, "md5" if len(expected) == 32 else "sha256") != expected:
            raise ValueError(f"{path.name} does not match its checksum")
        if path.suffix == ".zip":
            extract_archive(path, remove_finished=True)
