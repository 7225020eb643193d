"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from avalanche_isolation._files import user_path


def expanded(path: Path | None) -> Path | None:
    """Expand the ``~`` that a shell leaves, as in ``--out=~/runs``."""
    return path and user_path(path)


def option(text: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False, **more)


Sources = Annotated[
    list[str] | None,
    option("An image folder, .npz file or known source; repeat it.", "DIR", "--source"),
]
Scenario = Annotated[str | None, option("task, domain or class.", "NAME")]
DataRoot = Annotated[
    Path | None, option("The folder of the datasets [data].", "DIR", callback=expanded)
]
Download = Annotated[bool, option("Fetch missing datasets.", None, "--download")]
TrainLimit = Annotated[int | None, option("Training images per source [all].", "N")]
TestLimit = Annotated[int | None, option("Test images per source [all].", "N")]
