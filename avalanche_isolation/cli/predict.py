"""The ``predict`` command."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import user_path
from avalanche_isolation.cli.options import (
    Device,
    Folder,
    TrustRemoteCode,
    expanded,
    option,
)
from avalanche_isolation.cli.output import open_learner


def predict(
    folder: Folder,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[INPUT]...",
            help="Images, folders, tables, or texts in quotes. With - or none, each "
            "line of standard input is a path or a text.",
        ),
    ] = None,
    task: Annotated[
        str | None, option("The task of all inputs [found for each].", "NAME")
    ] = None,
    unknown: Annotated[
        bool, option("With --task, also check for unknown inputs.", None, "--unknown")
    ] = False,
    unknown_rate: Annotated[
        float | None,
        option("The share of genuine inputs that may be called unknown [0.03].", "X"),
    ] = None,
    base_if_unknown: Annotated[
        bool,
        option("In generation, the backbone answers those.", None, "--base-if-unknown"),
    ] = False,
    column: Annotated[
        str | None,
        option(
            "The tables' column of texts or paths.", "NAME", "--column", "--text-column"
        ),
    ] = None,
    out: Annotated[
        Path | None,
        option("A .csv or .jsonl file [standard output].", "FILE", callback=expanded),
    ] = None,
    form: Annotated[
        str | None,
        option(
            "table, csv or jsonl [a table on a terminal, or csv].", "NAME", "--format"
        ),
    ] = None,
    device: Device = "auto",
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Name each input's task and label, and say whether it is unknown.

    An input that cannot be read is named, its row stays empty, and the status is 1.
    """
    from avalanche_isolation.cli.rows import chosen_format, write_rows
    from avalanche_isolation.learner.folder.model_folder import ModelFolder

    inputs, form = inputs or ["-"], chosen_format(form, out)
    reads_text = ModelFolder(folder).manifest().base.modality == "text"
    paths = [user_path(given) for given in inputs if os.path.exists(user_path(given))]
    if out and out.exists() and any(map(out.samefile, paths)):
        raise refusal(str(out), "it is one of the inputs", "give --out another file")

    typed = "-" in inputs and sys.stdin.isatty()
    with open_learner(folder, device, trust_remote_code) as learner:
        rows = learner.stream(
            _expanded(inputs, reads_text),
            task=task,
            unknown=unknown or None,
            unknown_rate=unknown_rate,
            base_if_unknown=base_if_unknown,
            column=column,
            window=1 if typed else None,
        )
        failed = write_rows(rows, form, out, typed)
    raise typer.Exit(1 if failed else 0)


def _expanded(inputs: list[str], reads_text: bool) -> Iterator[object]:
    from avalanche_isolation.learner.predict.inputs import BLANK_ROW, LIST_SUFFIXES

    for given in inputs:
        if given == "-":
            lines = (
                line.decode("utf-8-sig", "surrogateescape") for line in sys.stdin.buffer
            )
            yield from (
                line.rstrip("\r\n") if line.strip() else BLANK_ROW for line in lines
            )
            continue
        # A mistyped path is reported, and not taken for a text.
        word = len(given.split()) == 1 and ("/" in given or os.sep in given)
        named = word or given.lower().endswith(LIST_SUFFIXES)
        is_path = (
            not reads_text or named or (given and os.path.exists(user_path(given)))
        )
        yield Path(given) if is_path else given
