"""The ``audit`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation._text_table import one_line, text_table
from avalanche_isolation.cli.options import (
    Device,
    Folder,
    LabelColumn,
    TextColumn,
    TrustRemoteCode,
    expanded,
    option,
)
from avalanche_isolation.cli.output import open_learner, say


def audit(
    folder: Folder,
    source: Annotated[str, typer.Argument(help="An image folder, or a table of text.")],
    task: Annotated[
        str | None, option("Its task [the one of its name].", "NAME")
    ] = None,
    out: Annotated[
        Path, option("The page [audit.html].", "FILE", callback=expanded)
    ] = Path("audit.html"),
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    device: Device = "auto",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """List the labels of a source that are probably wrong, the worst first.

    The task may have learned the source already. Correct it, and learn it again.
    """
    with open_learner(folder, device, trust_remote_code) as learner:
        doubts = learner.audit(
            source,
            task=task,
            page=out,
            text_column=text_column,
            label_column=label_column,
        )
    rows = [
        [f"{row.probability:.4f}", row.truth, row.label, one_line(_shown(row.input))]
        for row in doubts
    ]
    header = ["probability", "truth", "label", "input"]
    say("\n".join(text_table([header, *rows])) if rows else "No label is in doubt.")
    say(f"Page: {out}")


def _shown(value: object) -> str:
    if isinstance(value, Path) and value.is_relative_to(Path.cwd()):
        return str(value.relative_to(Path.cwd()))
    return str(value) if isinstance(value, str | Path) else "an image of the array"
