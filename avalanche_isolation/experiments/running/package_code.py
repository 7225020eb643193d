"""This package's version and the hash of its code, as this process runs it."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

from avalanche_isolation._errors import refusal

_ROOT = Path(__file__).parents[2]
_DECIDES_NO_NUMBER = ("cli/", "evaluation/plots/", "experiments/reporting/")


def source_digest(root: Path) -> str:
    """Hash the modules below ``root`` that can change a result."""
    content = hashlib.sha256()
    for name in sorted(p.relative_to(root).as_posix() for p in root.rglob("[!.]*.py")):
        if not name.startswith(_DECIDES_NO_NUMBER):
            text = (root / name).read_bytes().replace(b"\r\n", b"\n")
            content.update(hashlib.sha256(text).digest())
    return content.hexdigest()[:16]


_BEFORE_IMPORTS = source_digest(_ROOT)


@cache
def package_digest() -> str:
    """The version, and a hash that also tells apart the edits of a checkout."""
    if source_digest(_ROOT) != _BEFORE_IMPORTS:
        reason = "it changed while it was being imported"
        raise refusal("avalanche_isolation", reason, "run the study again")
    return f"{version('avalanche_isolation')}+{_BEFORE_IMPORTS}"
