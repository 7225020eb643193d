"""The ``forget`` command."""

from typing import Annotated

from avalanche_isolation._text_table import one_line
from avalanche_isolation.cli.options import Folder, Task, TrustRemoteCode, option
from avalanche_isolation.cli.output import open_learner, say


def forget(
    folder: Folder,
    task: Task,
    last: Annotated[
        bool, option("Undo only its newest change.", None, "--last")
    ] = False,
    label: Annotated[str | None, option("Remove only this class.", "NAME")] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Remove a task or one of its classes, or undo its newest change."""
    with open_learner(folder, "cpu", trust_remote_code) as learner:
        before = learner.tasks
        learner.forget(task, last=last, label=label)
    said = f"Forgot {task}. Tasks: {', '.join(learner.tasks) or 'none'}"
    if label is not None:
        said = f"Forgot the class {label} of {task}."
    elif learner.tasks.keys() == before.keys():
        said = f"Undid the newest change to {task}."
    say(one_line(said))
