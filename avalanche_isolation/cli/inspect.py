"""The ``inspect`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation._files import user_path
from avalanche_isolation.cli.output import say


def inspect(
    file: Annotated[Path, typer.Argument(help="A saved model or strategy.")],
) -> None:
    """Show a saved model's tasks, capacity and reuse."""
    from avalanche_isolation.subnets.io.snapshot import read_usage

    say(str(read_usage(user_path(file))))
