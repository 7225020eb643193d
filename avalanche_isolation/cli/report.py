"""The ``report`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation.cli.options import expanded, option
from avalanche_isolation.cli.publishing import publish


def report(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="The output of run.", callback=expanded),
    ],
    study: Annotated[str | None, option("One protocol's name [all].", "NAME")] = None,
    reference: Annotated[
        str | None, option("The method that the others are compared with.", "LABEL")
    ] = None,
    out: Annotated[
        Path | None, option("Where to write it [DIR].", "DIR", callback=expanded)
    ] = None,
) -> None:
    """Write an HTML report, with tables and figures, from finished runs."""
    publish(folder, study, reference, out or folder)
