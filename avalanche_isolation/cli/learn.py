"""The ``learn`` command."""

from typing import Annotated

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.cli.options import (
    Backend,
    Device,
    Folder,
    GpusPerCell,
    ImageSize,
    Jobs,
    LabelColumn,
    LabelledSources,
    RayAddress,
    Retries,
    SkipUnreadable,
    TextColumn,
    TrainLimit,
    TrustRemoteCode,
    option,
)
from avalanche_isolation.cli.output import open_learner, say


def learn(
    folder: Folder,
    sources: LabelledSources,
    task: Annotated[str | None, option("The name [the source's].", "NAME")] = None,
    replace: Annotated[
        bool, option("Learn it from these sources alone.", None, "--replace")
    ] = False,
    backbone: Annotated[
        str | None,
        option(
            "For the first task: a published model or its folder; or cnn, cnn8, "
            "lenet5, resnet18 or mlp, which need no download "
            "[facebook/dinov2-small, or sentence-transformers/all-MiniLM-L6-v2].",
            "NAME",
        ),
    ] = None,
    objective: Annotated[
        str | None,
        option(
            "For the first task: classification or generation [the former].", "NAME"
        ),
    ] = None,
    image_size: ImageSize = None,
    max_length: Annotated[
        int | None, option("Tokens kept of a text [the backbone's limit].", "N")
    ] = None,
    max_answer_length: Annotated[
        int | None, option("Tokens kept of an answer, in generation [128].", "N")
    ] = None,
    epochs: Annotated[
        int | None,
        option(
            "Of a mask [5, where one is likely to help]; from scratch [9 to 60].", "N"
        ),
    ] = None,
    train_limit: TrainLimit = None,
    seed: Annotated[int, option("The seed [0].", "N")] = 0,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    skip_unreadable: SkipUnreadable = False,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = "auto",
    jobs: Jobs = None,
    backend: Backend = "joblib",
    ray_address: RayAddress = None,
    gpus_per_cell: GpusPerCell = None,
    retries: Retries = None,
) -> None:
    """Add a task for each source, or add to the task of that name.

    Later calls need neither the old data nor the first call's options. A sample that
    the task knows is skipped, or moved if its label has changed.
    """
    from avalanche_isolation.cli.request import image_settings, ray_backend

    size = image_settings(image_size)["image_size"]
    ray = ray_backend(backend, device, ray_address, gpus_per_cell, retries, jobs)
    reports = []
    with open_learner(folder, device, trust_remote_code) as learner:
        try:
            reports = learner.learn(
                *sources,
                task=task,
                replace=replace,
                backbone=backbone,
                image_size=size,
                objective=objective,
                max_length=max_length,
                max_answer_length=max_answer_length,
                epochs=epochs,
                train_limit=train_limit,
                seed=seed,
                text_column=text_column,
                label_column=label_column,
                skip_unreadable=skip_unreadable,
                jobs=jobs,
                ray=ray,
                progress=True,
            )
        except IsolationError as error:
            reports = getattr(error, "learned", [])
            raise
        finally:
            for report in reports:
                say(str(report))
