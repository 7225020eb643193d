"""The ``evaluate`` command."""

from pathlib import Path
from typing import Annotated

from avalanche_isolation.cli.options import (
    Device,
    Folder,
    LabelColumn,
    LabelledSources,
    TextColumn,
    TrustRemoteCode,
    expanded,
    option,
)
from avalanche_isolation.cli.output import open_learner, say


def evaluate(
    folder: Folder,
    sources: LabelledSources,
    task: Annotated[
        str | None, option("Their task [the one of each source's name].", "NAME")
    ] = None,
    out: Annotated[
        Path, option("The page [evaluation.html].", "FILE", callback=expanded)
    ] = Path("evaluation.html"),
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    device: Device = "auto",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure the accuracy of each task and class, and show the mistakes on a page.

    A source's test part is used. A source that has none is used whole.
    """
    with open_learner(folder, device, trust_remote_code) as learner:
        evaluations = learner.evaluate(
            *sources,
            task=task,
            page=out,
            text_column=text_column,
            label_column=label_column,
        )
    for evaluation in evaluations:
        say(str(evaluation))
    say(f"Page: {out}")
