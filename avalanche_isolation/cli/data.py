"""The ``data`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation.cli.options import (
    DataRoot,
    Download,
    ImageSize,
    Objective,
    Scenario,
    Sources,
    TestLimit,
    TrainLimit,
    TrustRemoteCode,
    expanded,
    option,
)
from avalanche_isolation.cli.output import say


def data(
    stream: Annotated[str | None, typer.Argument(help="By default, digits.")] = None,
    source: Sources = None,
    scenario: Scenario = None,
    objective: Objective = None,
    model: Annotated[
        str | None, option("A published model or folder to prepare for.", "NAME")
    ] = None,
    image_size: ImageSize = None,
    train_limit: TrainLimit = None,
    test_limit: TestLimit = None,
    data_root: DataRoot = None,
    download: Download = False,
    trust_remote_code: TrustRemoteCode = False,
    out: Annotated[
        Path | None,
        option("The contact sheet [runs/NAME.png].", "FILE", callback=expanded),
    ] = None,
) -> None:
    """List each experience's classes and counts, and draw a contact sheet."""
    from avalanche_isolation.cli.request import image_settings, requested_protocol

    limits = {"train_limit": train_limit, "test_limit": test_limit}
    forced = limits | image_settings(image_size)
    kind = {"scenario": scenario, "objective": objective}
    protocol = requested_protocol(stream, source, kind, {"models": model}, forced)

    from avalanche_isolation.benchmarks import contact_sheet, describe
    from avalanche_isolation.experiments.running.building import Site, build_benchmark

    cell = protocol.cell(protocol.streams[0], protocol.models[0], "", {})
    root = data_root or protocol.data_root
    site = Site(protocol.folder, root, download, trust_remote_code=trust_remote_code)
    benchmark = build_benchmark(cell, site)
    say(describe(benchmark))
    if out or "tokenizer" not in benchmark.info.preprocessing:
        sheet = contact_sheet(benchmark, out or Path("runs", f"{protocol.name}.png"))
        say(f"\nContact sheet: {sheet}")
