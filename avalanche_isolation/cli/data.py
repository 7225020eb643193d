"""The ``data`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation.cli.options import (
    DataRoot,
    Download,
    Scenario,
    Sources,
    TestLimit,
    TrainLimit,
    expanded,
    option,
)
from avalanche_isolation.cli.output import say


def data(
    stream: Annotated[str | None, typer.Argument(help="By default, digits.")] = None,
    source: Sources = None,
    scenario: Scenario = None,
    train_limit: TrainLimit = None,
    test_limit: TestLimit = None,
    data_root: DataRoot = None,
    download: Download = False,
    out: Annotated[
        Path | None,
        option("The contact sheet [runs/NAME.png].", "FILE", callback=expanded),
    ] = None,
) -> None:
    """List each experience's classes and counts, and draw a contact sheet."""
    from avalanche_isolation.cli.request import requested_protocol

    limits = {"train_limit": train_limit, "test_limit": test_limit}
    protocol = requested_protocol(stream, source, scenario, {}, limits)

    from avalanche_isolation.benchmarks import contact_sheet, describe
    from avalanche_isolation.experiments.protocol.cells import Part, Settings
    from avalanche_isolation.experiments.running.building import Site, build_benchmark

    first = protocol.streams[0]
    options = {**protocol.settings, **first.values, **protocol.forced}
    settings = {
        key: options.pop(key) for key in Settings.model_fields if key in options
    }
    site = Site(protocol.folder, data_root or protocol.data_root, download)
    part = Part(name=first.name, options=options)
    benchmark = build_benchmark(part, Settings(**settings), protocol.seeds[0], site)
    say(describe(benchmark))
    sheet = contact_sheet(benchmark, out or Path("runs", f"{protocol.name}.png"))
    say(f"\nContact sheet: {sheet}")
