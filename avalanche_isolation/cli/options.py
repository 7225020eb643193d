"""The flags that several commands share."""

from functools import partial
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
    option(
        "A folder, .npz file, table or known source; repeat it.",
        "DIR",
        "--source",
    ),
]
Scenario = Annotated[str | None, option("task, domain or class.", "NAME")]
Objective = Annotated[
    str | None,
    option("With --source: regression, multilabel or segmentation.", "NAME"),
]
DataRoot = Annotated[
    Path | None, option("The folder of the datasets [data].", "DIR", callback=expanded)
]
Download = Annotated[bool, option("Fetch missing datasets.", None, "--download")]
ImageSize = Annotated[
    str | None, option("The side, or height and width [the model's, or 32].", "N|HxW")
]
TrustRemoteCode = Annotated[
    bool, option("Run a pretrained model's own code.", None, "--trust-remote-code")
]
TrainLimit = Annotated[int | None, option("Training samples per source [all].", "N")]
TestLimit = Annotated[int | None, option("Test samples per source [all].", "N")]
Device = Annotated[str, option("auto, cpu, mps or cuda:N [auto].", "NAME")]
Jobs = Annotated[
    int | None,
    option("How many train at once [the cores, up to 4; 1 on a GPU].", "N", min=1),
]
_ray = partial(option, rich_help_panel="Options of Ray")
Backend = Annotated[str, _ray("joblib or ray [joblib].", "NAME")]
RayAddress = Annotated[
    str | None, _ray("A running cluster [a private one].", "HOST:PORT")
]
GpusPerCell = Annotated[
    float | None, _ray("0.5 shares a GPU [1 with CUDA].", "X", min=0)
]
Retries = Annotated[int | None, _ray("After a worker dies [2].", "N", min=0)]
Folder = Annotated[Path, typer.Argument(help="The model's folder.", callback=expanded)]
Task = Annotated[str, typer.Argument(help="The task's name.")]
LabelledSources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE...", help="Image folders, or tables of text."),
]
TextColumn = Annotated[str | None, option("A table's column of texts.", "NAME")]
LabelColumn = Annotated[str | None, option("A table's column of labels.", "NAME")]
SkipUnreadable = Annotated[
    bool, option("Leave out what cannot be read.", None, "--skip-unreadable")
]
