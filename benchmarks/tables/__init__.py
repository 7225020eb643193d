"""The manual's tables and figures, made from the committed results.

A page asks for a table with ``<!-- KIND: WORD ... -->``, and everything up to
``<!-- end -->`` is replaced. The words go to that kind's function in :data:`KINDS`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from benchmarks.tables import growing, papers, speed, studies

ROOT = Path(__file__).parents[2]
KINDS: dict[str, Callable[..., str]] = {
    "results": studies.table,
    "across": studies.across,
    "networks": studies.by_network,
    "studies": studies.by_study,
    "method": studies.of_method,
    "beside": papers.accuracies,
    "transfer": papers.transfer,
    "speed": speed.table,
    "growing": growing.table,
}
_BLOCK = re.compile(r"(<!-- (\w+): (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str) -> str:
    """A page's text with every table written afresh."""
    return _BLOCK.sub(lambda m: m[1] + KINDS[m[2]](*m[3].split()) + m[4], page)


def pages() -> list[Path]:
    """The README and the manual."""
    others = [ROOT / "CONTRIBUTING.md", ROOT / "examples" / "README.md"]
    return [ROOT / "README.md", *others, *sorted((ROOT / "docs").rglob("*.md"))]
