"""The ``rename`` command."""

from typing import Annotated

import typer

from avalanche_isolation._text_table import one_line
from avalanche_isolation.cli.options import Folder, Task, TrustRemoteCode
from avalanche_isolation.cli.output import open_learner, say


def rename(
    folder: Folder,
    task: Task,
    old: Annotated[str, typer.Argument(help="One of its classes.")],
    new: Annotated[str, typer.Argument(help="A new name, or another of its classes.")],
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Rename a class. Onto an existing class, that merges the two.

    Later sources may go on using the old name.
    """
    with open_learner(folder, "cpu", trust_remote_code) as learner:
        count = sum(map(len, learner.tasks.values()))
        learner.rename(task, old, new)
    merged = sum(map(len, learner.tasks.values())) < count
    say(one_line(f"Merged {old} into {new}." if merged else f"Renamed {old} to {new}."))
