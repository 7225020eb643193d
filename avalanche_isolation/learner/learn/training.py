"""Training one task with a strategy. This reads no model folder and writes none."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor

from avalanche_isolation import benchmarks
from avalanche_isolation._errors import refusal
from avalanche_isolation.allocation import FrozenBase
from avalanche_isolation.benchmarks.appending import benchmark_like
from avalanche_isolation.benchmarks.assembly import altered
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.engine.predictor import BATCH
from avalanche_isolation.engine.state import Tree, model_tree, task_tree
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.manifest import PartEntry
from avalanche_isolation.learner.folder.tasks import (
    NamedTasks,
    TaskFiles,
    portable,
    with_id,
)
from avalanche_isolation.learner.learn.head import LogisticGrafting
from avalanche_isolation.learner.learn.options import LearnOptions
from avalanche_isolation.learner.learn.progress import ProgressDisplay
from avalanche_isolation.learner.outcomes import Evaluation
from avalanche_isolation.learner.sources import distinctive_folder, remembered_columns
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.training import (
    GRAPAPlus,
    IsolatingStrategy,
    IsolationPlugin,
    LinearDecayPlugin,
)

_HELD_OUT = 0.1  # Of a source that has no test part, for the report.
_GRAFT_EPOCHS = 5  # It stops earlier once validation gains nothing.
_SCRATCH_STEPS, _SCRATCH_EPOCHS = 800, (9, 60)  # A small task needs more epochs.
_SCRATCH_LR = 2e-3  # The studies' default for Adam. Graft sets its own.


@dataclass(frozen=True)
class TrainingJob:
    """All that a process needs to train one task.

    :param earlier: What it builds on: the task's older parts, or every task if they
        share weights. It is ``None`` only for a new model.
    """

    task: str
    source: str
    base: Base
    earlier: TaskFiles | None
    options: LearnOptions


@dataclass(frozen=True)
class TrainedTask:
    """The result of a job.

    :param tree: The new part's file, or the new shared one.
    :param features: The router's features of the held-out samples.
    """

    tree: Tree
    part: PartEntry
    preprocessing: dict[str, Any]
    held_out: Evaluation
    features: list[Tensor]


def train_task(job: TrainingJob) -> TrainedTask:
    """Train a task, and test it on the samples that were held out."""
    progress = ProgressDisplay(job.task, job.options.progress)
    with closing(progress), seeded("learn", job.options.seed):
        progress.begin("reading")
        model, older = _model(job)
        benchmark = _benchmark(job, model, older)
        progress.begin("preparing")
        experience = benchmark.train_stream[0]
        samples = len(experience.dataset)
        _strategy(job, model, samples, progress).train(experience, eval_streams=[])
        predictor = model.cpu().predictor
        index = max(predictor.store.subnetworks)
        tasks = NamedTasks(predictor, {job.task: [*older, index]}, job.options.device)
        held_out, features = _test(tasks, benchmark, progress)
    if own_file := predictor.store.sharing.independent:
        tree = with_id(task_tree(predictor, index, model.module))
    else:
        tree = with_id(model_tree(predictor, model.module))
    part = PartEntry(
        id=tree["id"] if own_file else None,
        subnetwork=None if own_file else index,
        classes=model.class_names[index],
        samples=samples,
        columns=benchmark.info.sources[0].columns,
        folder=distinctive_folder(job.source),
        altered=altered(experience.dataset),
        accuracy=round(held_out.accuracy, 4),
        bit_depths=sorted({s.bit_depth or 8 for s in benchmark.info.sources} - {8}),
    )
    preprocessing = portable(benchmark.info.preprocessing)
    return TrainedTask(tree, part, preprocessing, held_out, features)


def _model(job: TrainingJob) -> tuple[IsolatedModel, Sequence[int]]:
    """The model to train, and the ids of the task's older parts in it."""
    network, backbone = job.base.network(), job.base.backbone
    # A folder answers without task labels, and nobody knows what its later tasks are.
    model = IsolatedModel(clone(network), router=ClassStatistics(shrink=False))
    if job.earlier is None or not job.earlier.names:
        return model, []
    tasks = job.earlier.load(network)
    preprocessing = dict(job.earlier.manifest.preprocessing)
    if backbone and backbone.modality == "text":
        preprocessing["tokenizer"] = backbone.name
    store = replace(
        tasks.predictor.store, seed=torch.initial_seed(), preprocessing=preprocessing
    )
    model.engine.adopt(tasks.predictor.with_store(store))
    return model, tasks.subnetworks.get(job.task, [])


def _benchmark(job: TrainingJob, model: IsolatedModel, older: Sequence[int]) -> Any:
    given, base, labels = job.options, job.base, model.subnetworks
    options: dict[str, Any] = {
        "backbone": base.backbone,
        "augment": base.backbone is None,
        "test_fraction": _HELD_OUT,
        "seed": given.seed,
        "train_limit": given.train_limit,
        "test_limit": given.train_limit,
        "skip_unreadable": given.skip_unreadable,
    }
    columns: Any = {
        "text_column": given.text_column,
        "label_column": given.label_column,
    }
    if job.earlier is None:
        options |= columns | {
            "image_size": base.image_size,
            "max_length": given.max_length,
        }
        benchmark = benchmarks.heterogeneous_benchmark([job.source], **options)
    elif labels:
        options |= remembered_columns(
            job.source, job.earlier.manifest, job.task, **columns
        )
        options |= {"label": labels[older[0]]} if older else {"scenario": "task"}
        benchmark = benchmarks.appended_benchmark(model, job.source, **options)
    else:
        preprocessing = job.earlier.manifest.preprocessing
        benchmark = benchmark_like(preprocessing, job.source, **options, **columns)
    if not older and len(names := benchmark.info.class_names[0]) < 2:
        reason = f"it has only the class {names[0]!r}, so nothing to tell apart"
        raise refusal(job.source, reason, "give it two classes or more")
    return benchmark


def _strategy(
    job: TrainingJob, model: IsolatedModel, samples: int, progress: ProgressDisplay
) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        evaluator = EvaluationPlugin(collect_all=False)
    options: dict[str, Any] = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters(), _SCRATCH_LR),
        "train_mb_size": BATCH,
        "device": job.options.device,
        "evaluator": evaluator,
    }
    if job.base.backbone is not None:
        graft = IsolationPlugin(
            reuse=LogisticGrafting(), allocation=FrozenBase(norms=True)
        )
        options["train_epochs"] = job.options.epochs or _GRAFT_EPOCHS
        return IsolatingStrategy(isolation=graft, plugins=[progress], **options)
    least, most = _SCRATCH_EPOCHS
    epochs = min(max(_SCRATCH_STEPS // math.ceil(samples / BATCH), least), most)
    options["plugins"] = [LinearDecayPlugin(), progress]
    return GRAPAPlus(train_epochs=job.options.epochs or epochs, **options)


def _test(
    tasks: NamedTasks, benchmark: Any, progress: ProgressDisplay
) -> tuple[Evaluation, list[Tensor]]:
    """Count the answers to the held-out samples, and keep the router's features."""
    evaluation = Evaluation(tasks.names[0])
    dataset, names = benchmark.test_stream[0].dataset, benchmark.info.class_names[0]
    loader: Any = batch_loader(dataset, batch_size=4 * BATCH, shuffle=False)
    progress.begin("testing", len(loader))
    features: list[Any] = []
    for x, y, _ in loader:
        answers = tasks.predictor.predict(x, tasks.choice, tasks.knows_unknown)
        for truth, output in zip(y.tolist(), answers.outputs.tolist(), strict=True):
            evaluation.confusion[names[truth], tasks.classes[0][output]] += 1
        features.append(answers.features or [])
        progress.advance()
    return evaluation, [torch.cat(block) for block in zip(*features, strict=True)]
