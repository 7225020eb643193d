"""The ``report`` command, with which ``run`` ends too."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation._files import write_text
from avalanche_isolation._text_table import one_line
from avalanche_isolation.cli.options import expanded, option
from avalanche_isolation.cli.output import console, say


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


def publish(
    folder: Path, study: str | None, reference: str | None, report_in: Path | None
) -> None:
    """Print the tables and write the files, the report only if it has a folder."""
    from avalanche_isolation.experiments import results
    from avalanche_isolation.experiments.reporting import spreadsheets, summary, tables

    runs = results.load_runs(folder, study)
    listing = (report_in or folder) / "results.csv"
    results.check_output(listing.parent)
    others = results.load_runs(folder) if study and listing.parent == folder else []
    write_text(listing, spreadsheets.runs_csv([*runs, *others]))
    several = len({run.study for run in runs}) > 1
    summaries = summary.summarise(runs)
    for methods in tables.by_setting(summaries):
        console().print(*reversed(tables.setting_tables(methods, [], several)))
    for label, text in dict.fromkeys(
        (each.group.method, text) for each in summaries for text in each.warnings
    ):
        say(one_line(f"Warning: {label}: {text}"), stderr=True)
    say(f"Results: {listing}")
    if report_in is not None and runs:
        from avalanche_isolation.experiments.reporting.html_report import write_report

        studies = results.load_studies(folder, study)
        say(f"Report: {write_report(studies, runs, reference, report_in)}")
