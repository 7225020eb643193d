"""The ``forget`` command."""

from typing import Annotated

import typer

from avalanche_isolation._text_table import one_line
from avalanche_isolation.cli.options import Folder, TrustRemoteCode, option
from avalanche_isolation.cli.output import open_learner, say


def forget(
    folder: Folder,
    task: Annotated[str, typer.Argument(help="The task's name.")],
    last: Annotated[
        bool, option("Undo only the newest learn of it.", None, "--last")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Remove a task from a model folder."""
    with open_learner(folder, "cpu", trust_remote_code) as learner:
        learner.forget(task, last=last)
    what = f"the newest part of {task}" if last else task
    say(one_line(f"Forgot {what}. Tasks: {', '.join(learner.tasks) or 'none'}"))
