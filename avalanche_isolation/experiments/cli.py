"""The command line. Each command imports what it needs, so ``--help`` is quick."""

import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from avalanche_isolation._errors import IsolationError

app = typer.Typer(
    help="Compare parameter-isolation methods and their baselines on image streams.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(text: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False, **more)


Sources = Annotated[
    list[str] | None,
    _option(
        "An image folder, .npz file or known source; repeat it.", "DIR", "--source"
    ),
]
Scenario = Annotated[str | None, _option("task, domain or class.", "NAME")]
DataRoot = Annotated[Path | None, _option("The folder of the datasets [data].", "DIR")]
Download = Annotated[bool, _option("Fetch missing datasets.", None, "--download")]
TrainLimit = Annotated[int | None, _option("Training images per source [all].", "N")]
TestLimit = Annotated[int | None, _option("Test images per source [all].", "N")]


@app.command()
def run(
    target: Annotated[
        str | None,
        typer.Argument(metavar="STREAM | PROTOCOL.toml", help="By default, digits."),
    ] = None,
    source: Sources = None,
    scenario: Scenario = None,
    methods: Annotated[str | None, _option("Names or import paths.", "A,B")] = None,
    model: Annotated[
        str | None, _option("Names or import paths [cnn8].", "A,B")
    ] = None,
    seeds: Annotated[str | None, _option("The seeds [0].", "0,1")] = None,
    epochs: Annotated[int | None, _option("Epochs per experience [9].", "N")] = None,
    train_limit: TrainLimit = None,
    test_limit: TestLimit = None,
    optimizer: Annotated[
        str | None, _option("adam, adamw or sgd [adam].", "NAME")
    ] = None,
    lr: Annotated[
        float | None, _option("The first learning rate [0.002].", "X")
    ] = None,
    batch_size: Annotated[int | None, _option("The batch size [64].", "N")] = None,
    data_root: DataRoot = None,
    download: Download = False,
    device: Annotated[str, _option("auto, cpu or cuda:N [auto].", "NAME")] = "auto",
    jobs: Annotated[
        int | None,
        _option("Runs at once [the cores, up to 4; 1 on a GPU].", "N", min=1),
    ] = None,
    backend: Annotated[str, _option("joblib or ray [joblib].", "NAME")] = "joblib",
    ray_address: Annotated[
        str | None, _option("A running Ray cluster [a private one].", "HOST:PORT")
    ] = None,
    gpus_per_cell: Annotated[
        float | None, _option("On Ray; 0.5 shares a GPU [1 with CUDA].", "X", min=0)
    ] = None,
    retries: Annotated[
        int | None, _option("On Ray, after a worker dies [2].", "N", min=0)
    ] = None,
    out: Annotated[
        Path | None, _option("The output folder [runs/NAME].", "DIR")
    ] = None,
    report: Annotated[bool, _option("End by writing the report [yes].")] = True,
) -> None:
    """Train and test methods, then print a table and write results and a report.

    Runs that already have a result in the output folder are not repeated. A flag
    replaces that setting everywhere in a protocol.
    """
    from avalanche_isolation.experiments.request import (
        check_backend,
        requested_protocol,
    )

    check_backend(backend, device, ray_address, gpus_per_cell, retries, jobs)
    lists = {"methods": methods, "models": model, "seeds": seeds}
    settings = {"epochs": epochs, "train_limit": train_limit, "test_limit": test_limit}
    training = {"optimizer": optimizer, "lr": lr, "batch_size": batch_size}
    protocol = requested_protocol(target, source, scenario, lists, settings | training)

    from joblib import cpu_count

    from avalanche_isolation.experiments.build import Site, choose_device
    from avalanche_isolation.experiments.cluster import RayBackend
    from avalanche_isolation.experiments.runner import run_study
    from avalanche_isolation.experiments.workers import Backend, execute

    device = choose_device(device)
    site = Site(protocol.folder, data_root or protocol.data_root, download, device)
    out = out or Path("runs", protocol.name.partition("~")[0])
    cores = min(cpu_count(), 4)
    runs: Backend = partial(execute, jobs=jobs or (cores if device == "cpu" else 1))
    if backend == "ray":
        gpus = float(device != "cpu") if gpus_per_cell is None else gpus_per_cell
        retries = 2 if retries is None else retries
        runs = RayBackend(ray_address, jobs or cores, gpus, retries)
    failures = run_study(protocol, out, site, runs, _console(stderr=True))
    _publish(out, protocol.name, None, out if report else None)
    for failure in failures:
        _say(f"Failed: {failure.label}: {failure.reason}", stderr=True)
    raise typer.Exit(1 if failures else 0)


@app.command("report")
def report_command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output of run.")],
    study: Annotated[str | None, _option("One protocol's name [all].", "NAME")] = None,
    reference: Annotated[
        str | None, _option("The method that the others are compared with.", "LABEL")
    ] = None,
    out: Annotated[Path | None, _option("Where to write it [DIR].", "DIR")] = None,
) -> None:
    """Write an HTML report, with tables and figures, from finished runs."""
    _publish(folder, study, reference, out or folder)


@app.command("list")
def list_command() -> None:
    """Name the streams, models and methods."""
    from avalanche_isolation.benchmarks.catalog import STREAMS
    from avalanche_isolation.experiments.catalog import METHODS, MODELS

    streams = {name: f"{s.scenario:8}{s.description}" for name, s in STREAMS.items()}
    models = {name: entry.description for name, entry in MODELS.items()}
    methods = {name: entry.description for name, entry in METHODS.items()}
    for title, rows in ("Streams", streams), ("Models", models), ("Methods", methods):
        _say("\n  ".join([title, *(f"{n:21}{text}" for n, text in rows.items())]))


@app.command()
def data(
    stream: Annotated[str | None, typer.Argument(help="By default, digits.")] = None,
    source: Sources = None,
    scenario: Scenario = None,
    train_limit: TrainLimit = None,
    test_limit: TestLimit = None,
    data_root: DataRoot = None,
    download: Download = False,
    out: Annotated[
        Path | None, _option("The contact sheet [runs/NAME.png].", "FILE")
    ] = None,
) -> None:
    """List each experience's classes and counts, and draw a contact sheet."""
    from avalanche_isolation.experiments.request import requested_protocol

    limits = {"train_limit": train_limit, "test_limit": test_limit}
    protocol = requested_protocol(stream, source, scenario, {}, limits)

    from avalanche_isolation.benchmarks import contact_sheet, describe
    from avalanche_isolation.experiments.build import Site, build_benchmark
    from avalanche_isolation.experiments.cells import Part, Settings

    first = protocol.streams[0]
    options = {**protocol.settings, **first.values, **protocol.forced}
    settings = {
        key: options.pop(key) for key in Settings.model_fields if key in options
    }
    site = Site(protocol.folder, data_root or protocol.data_root, download)
    part = Part(name=first.name, options=options)
    benchmark = build_benchmark(part, Settings(**settings), protocol.seeds[0], site)
    _say(describe(benchmark))
    sheet = contact_sheet(benchmark, out or Path("runs", f"{protocol.name}.png"))
    _say(f"\nContact sheet: {sheet}")


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="A saved model or strategy.")],
) -> None:
    """Show a saved model's tasks, capacity and reuse."""
    from avalanche_isolation.subnets.storage import read_usage

    _say(str(read_usage(file)))


def main() -> None:
    """Exit with 1 if a run failed, and with 2 for input that was refused."""
    # Importing Avalanche warns about an optional solver, here and in every worker.
    quiet = "no QP solver found"
    warnings.filterwarnings("ignore", quiet)
    os.environ.setdefault("PYTHONWARNINGS", f"ignore:{quiet}")
    try:
        app(prog_name="avalanche-isolation")
    except IsolationError as error:
        _say(f"Error: {error}", stderr=True)
        sys.exit(2)
    except OSError as error:
        _say(f"Error: {error}", stderr=True)
        sys.exit(1)


def _publish(
    folder: Path, study: str | None, reference: str | None, report_in: Path | None
) -> None:
    from avalanche_isolation.experiments import results, spreadsheets, summary, tables

    runs = results.load_runs(folder, study)
    listing = (report_in or folder) / "results.csv"
    results.check_output(listing.parent)
    others = results.load_runs(folder) if study and listing.parent == folder else []
    tables.write_text(listing, spreadsheets.runs_csv([*runs, *others]))
    several = len({run.study for run in runs}) > 1
    for summaries in tables.by_setting(summary.summarise(runs)):
        _console().print(*reversed(tables.setting_tables(summaries, [], several)))
    for label, text in dict.fromkeys(
        (run.group.method, text) for run in runs for text in run.result.warnings
    ):
        _say(tables.one_line(f"Warning: {label}: {text}"), stderr=True)
    _say(f"Results: {listing}")
    if report_in is not None and runs:
        from avalanche_isolation.experiments.report import write_report

        studies = results.load_studies(folder, study)
        _say(f"Report: {write_report(studies, runs, reference, report_in)}")


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # A log has no edge to fold a table at.
    return console


def _say(text: str, stderr: bool = False) -> None:
    _console(stderr).print(text, markup=False, soft_wrap=True)
