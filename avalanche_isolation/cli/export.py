"""The ``export`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation.cli.options import Folder, TrustRemoteCode, option
from avalanche_isolation.cli.output import open_learner, say


def export(
    folder: Folder,
    out: Annotated[
        Path,
        typer.Argument(
            help="NAME.onnx; or a new folder, for one task as an ordinary model of "
            "timm, transformers or sentence-transformers."
        ),
    ],
    task: Annotated[str | None, option("Only this task [all, routed].", "NAME")] = None,
    adapter: Annotated[
        bool, option("A task that generates, as an adapter of PEFT.", None, "--adapter")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a model that runs without this package."""
    with open_learner(folder, "cpu", trust_remote_code) as learner:
        written = learner.export(out, task=task, adapter=adapter)
    for path in written:
        say(f"Wrote {path} ({path.stat().st_size:,} bytes)")
