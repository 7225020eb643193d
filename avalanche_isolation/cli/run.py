"""The ``run`` command."""

from pathlib import Path
from typing import Annotated

import typer

from avalanche_isolation.cli.options import (
    Backend,
    DataRoot,
    Device,
    Download,
    GpusPerCell,
    ImageSize,
    Jobs,
    Objective,
    RayAddress,
    Retries,
    Scenario,
    Sources,
    TestLimit,
    TrainLimit,
    TrustRemoteCode,
    expanded,
    option,
)
from avalanche_isolation.cli.output import console, say
from avalanche_isolation.cli.report import publish


def run(
    target: Annotated[
        str | None,
        typer.Argument(metavar="STREAM | PROTOCOL.toml", help="By default, digits."),
    ] = None,
    source: Sources = None,
    scenario: Scenario = None,
    objective: Objective = None,
    methods: Annotated[str | None, option("Names or import paths.", "A,B")] = None,
    model: Annotated[
        str | None,
        option("Names, published models, folders or import paths [cnn8].", "A,B"),
    ] = None,
    seeds: Annotated[str | None, option("The seeds [0].", "0,1")] = None,
    epochs: Annotated[int | None, option("Epochs per experience [9].", "N")] = None,
    train_limit: TrainLimit = None,
    test_limit: TestLimit = None,
    image_size: ImageSize = None,
    augment: Annotated[
        str | None, option("none, shift, or flip, which also shifts [none].", "NAME")
    ] = None,
    optimizer: Annotated[
        str | None, option("adam, adamw or sgd [adam].", "NAME")
    ] = None,
    lr: Annotated[float | None, option("The first learning rate [0.002].", "X")] = None,
    batch_size: Annotated[int | None, option("The batch size [64].", "N")] = None,
    data_root: DataRoot = None,
    download: Download = False,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = "auto",
    jobs: Jobs = None,
    backend: Backend = "joblib",
    ray_address: RayAddress = None,
    gpus_per_cell: GpusPerCell = None,
    retries: Retries = None,
    out: Annotated[
        Path | None, option("The output folder [runs/NAME].", "DIR", callback=expanded)
    ] = None,
    save_models: Annotated[
        bool, option("Keep each run's model, in OUT/models.", None, "--save-models")
    ] = False,
    report: Annotated[bool, option("End by writing the report [yes].")] = True,
) -> None:
    """Train and test methods, then print a table and write results and a report.

    Runs that already have a result in the output folder are not repeated. A flag
    replaces that setting everywhere in a protocol.
    """
    from avalanche_isolation.cli.request import (
        image_settings,
        ray_backend,
        requested_protocol,
    )

    ray = ray_backend(backend, device, ray_address, gpus_per_cell, retries, jobs)
    lists = {"methods": methods, "models": model, "seeds": seeds}
    settings = {"epochs": epochs, "train_limit": train_limit, "test_limit": test_limit}
    settings |= image_settings(image_size, augment)
    training = {"optimizer": optimizer, "lr": lr, "batch_size": batch_size}
    kind = {"scenario": scenario, "objective": objective}
    protocol = requested_protocol(target, source, kind, lists, settings | training)

    from avalanche_isolation._processes import default_jobs
    from avalanche_isolation.experiments.running.building import Site
    from avalanche_isolation.experiments.running.study_run import run_study
    from avalanche_isolation.learner.learn.studies import save_cell
    from avalanche_isolation.subnets.devices import choose_device

    found = choose_device(device)
    root = data_root or protocol.data_root
    saver = save_cell if save_models else None
    site = Site(protocol.folder, root, download, found, trust_remote_code, saver)
    out = out or Path("runs", protocol.name.partition("~")[0])
    where = ray or jobs or default_jobs(found)
    failures = run_study(protocol, out, site, where, console(stderr=True))
    publish(out, protocol.name, None, out if report else None)
    if save_models:
        say(f"Models: {out / 'models'}, named as in the cell column of the results")
    for failure in failures:
        say(f"Failed: {failure}", stderr=True)
    raise typer.Exit(1 if failures else 0)
