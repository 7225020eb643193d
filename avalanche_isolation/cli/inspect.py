"""The ``inspect`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation._files import user_path
from avalanche_isolation.cli.output import say


def inspect(
    file: Annotated[
        Path, typer.Argument(help="A model folder, or a saved model or strategy.")
    ],
) -> None:
    """Show a model folder's tasks, or a saved model's tasks, capacity and reuse."""
    if user_path(file).is_dir():
        from avalanche_isolation.learner.describing import describe
        from avalanche_isolation.learner.folder import ModelFolder

        folder = ModelFolder(file)
        say(folder.read(lambda manifest: describe(folder, manifest)))
    else:
        from avalanche_isolation.engine.state import read_usage

        say(str(read_usage(user_path(file))))
