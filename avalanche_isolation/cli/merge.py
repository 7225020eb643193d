"""The ``merge`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation._text_table import one_line
from avalanche_isolation.cli.options import Folder, expanded, option
from avalanche_isolation.cli.output import open_learner, say


def merge(
    folder: Folder,
    others: Annotated[
        list[Path],
        typer.Argument(metavar="OTHER...", help="Model folders on the same backbone."),
    ],
    out: Annotated[
        Path | None,
        option(
            "Join them all there, and leave FOLDER as it is.", "DIR", callback=expanded
        ),
    ] = None,
) -> None:
    """Add the tasks of other model folders to FOLDER, which may be new."""
    with open_learner(out or folder) as learner:
        added = learner.merge(*([folder] if out else []), *others)
    tasks = ", ".join(learner.tasks) or "none"
    say(one_line(f"Added {', '.join(added) or 'nothing'}. Tasks: {tasks}"))
