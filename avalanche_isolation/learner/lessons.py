"""Learning one source with a strategy. This reads no model folder and writes none."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor

from avalanche_isolation import benchmarks
from avalanche_isolation._errors import refusal
from avalanche_isolation.benchmarks.appending import benchmark_like
from avalanche_isolation.benchmarks.assembly import altered
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.engine.predictor import BATCH
from avalanche_isolation.learner import provenance, stores
from avalanche_isolation.learner.answering import Answerer
from avalanche_isolation.learner.bases import Origin
from avalanche_isolation.learner.manifest import Part
from avalanche_isolation.learner.outcomes import Evaluation
from avalanche_isolation.learner.progress import Stages
from avalanche_isolation.learner.weight_files import Tree
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.training import Graft, GRAPAPlus, LinearDecayPlugin

_HELD_OUT = 0.1
_GRAFT_EPOCHS = 5  # It stops earlier once validation gains nothing.
_SCRATCH_STEPS, _SCRATCH_EPOCHS = 800, (9, 60)  # A small task needs more epochs.
_SCRATCH_RATE = 2e-3


@dataclass(frozen=True)
class Lesson:
    """All that one task's training needs.

    :param earlier: What it builds on: the task's older parts, or every task if they
        share weights.
    :param preprocessing: The model's, once it has a task.
    :param reading: Options of the benchmark.
    """

    task: str
    source: str
    origin: Origin
    earlier: stores.Stored | None
    preprocessing: Mapping[str, Any]
    reading: Mapping[str, Any]
    epochs: int | None
    seed: int
    device: str = "cpu"
    progress: str | None = None


@dataclass(frozen=True)
class Taught:
    """What a lesson gave.

    :param tree: The new part's file, or the new shared one.
    :param features: The router's features of the held-out samples.
    """

    tree: Tree
    part: Part
    preprocessing: dict[str, Any]
    held_out: Evaluation
    features: list[Tensor]


def teach(lesson: Lesson) -> Taught:
    """Train a task, and test it on the samples that were held out."""
    stages = Stages(lesson.task, lesson.progress)
    with closing(stages), seeded("learn", lesson.seed):
        stages.begin("reading")
        model, older = _model(lesson)
        benchmark = _benchmark(lesson, model, older)
        stages.begin("preparing")
        samples = len(benchmark.train_stream[0].dataset)
        _strategy(lesson, model, samples, stages).train(
            benchmark.train_stream[0], eval_streams=[]
        )
        predictor = model.cpu().predictor
        store = predictor.store
        index = max(store.subnetworks)
        tasks = Answerer(predictor, {lesson.task: [*older, index]}, lesson.device)
        held_out, features = _tested(lesson, tasks, benchmark, stages)
    shared = not store.sharing.independent
    tree = (
        stores.network_tree(predictor, model.module)
        if shared
        else stores.part_tree(predictor, index, model.module)
    )
    part = Part(
        id=None if shared else tree["id"],
        subnetwork=index if shared else None,
        classes=dict(store.get(index).class_names or {}),
        samples=samples,
        columns=benchmark.info.sources[0].columns,
        folder=provenance.telling_folder(lesson.source),
        altered=altered(benchmark.train_stream[0].dataset),
        accuracy=round(held_out.accuracy, 4),
        bit_depths=sorted({s.bit_depth or 8 for s in benchmark.info.sources} - {8}),
    )
    preprocessing = stores.portable(benchmark.info.preprocessing)
    return Taught(tree, part, preprocessing, held_out, features)


def _model(lesson: Lesson) -> tuple[IsolatedModel, list[int]]:
    """The model to train, and the ids of the task's older parts in it."""
    network = lesson.origin.build()
    model = IsolatedModel(clone(network))
    if lesson.earlier is None:
        return model, []
    tasks = lesson.earlier.on(network)
    preprocessing = dict(lesson.preprocessing)
    if (backbone := lesson.origin.backbone) and backbone.modality == "text":
        preprocessing["tokenizer"] = backbone.name
    store = replace(
        tasks.predictor.store, seed=torch.initial_seed(), preprocessing=preprocessing
    )
    model._adopt(model.module, tasks.predictor.with_store(store))
    return model, list(tasks.subnetworks.get(lesson.task, []))


def _benchmark(lesson: Lesson, model: IsolatedModel, older: list[int]) -> Any:
    origin, labels = lesson.origin, model.subnetworks
    options: Any = {"seed": lesson.seed, "test_fraction": _HELD_OUT, **lesson.reading}
    options |= {"backbone": origin.backbone, "augment": origin.backbone is None}
    if lesson.earlier is not None:
        given = options["text_column"], options["label_column"]
        learned = lesson.earlier.manifest.columns(lesson.task)
        options |= provenance.remembered_columns(
            lesson.source, learned, origin.base.modality, *given
        )
    if labels:
        place: Any = {"label": labels[older[0]]} if older else {"scenario": "task"}
        benchmark = benchmarks.appended_benchmark(
            model, lesson.source, **place, **options | {"max_length": None}
        )
    elif lesson.preprocessing:
        benchmark = benchmark_like(lesson.preprocessing, lesson.source, **options)
    else:
        benchmark = benchmarks.heterogeneous_benchmark(
            [lesson.source], image_size=origin.image_size, **options
        )
    if not older and len(names := benchmark.info.class_names[0]) < 2:
        reason = f"it has only the class {names[0]!r}, so nothing to tell apart"
        raise refusal(lesson.source, reason, "give it two classes or more")
    return benchmark


def _strategy(
    lesson: Lesson, model: IsolatedModel, samples: int, stages: Stages
) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        evaluator = EvaluationPlugin(collect_all=False)
    options: dict[str, Any] = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters(), _SCRATCH_RATE),
        "train_mb_size": BATCH,
        "device": lesson.device,
        "evaluator": evaluator,
    }
    if lesson.origin.backbone is not None:
        epochs = lesson.epochs or _GRAFT_EPOCHS
        return Graft(train_epochs=epochs, plugins=[_Progress(stages)], **options)
    least, most = _SCRATCH_EPOCHS
    epochs = min(max(_SCRATCH_STEPS // math.ceil(samples / BATCH), least), most)
    plugins = [LinearDecayPlugin(), _Progress(stages)]
    return GRAPAPlus(train_epochs=lesson.epochs or epochs, plugins=plugins, **options)


def _tested(
    lesson: Lesson, answerer: Answerer, benchmark: Any, stages: Stages
) -> tuple[Evaluation, list[Tensor]]:
    evaluation = Evaluation(lesson.task)
    dataset, names = benchmark.test_stream[0].dataset, benchmark.info.class_names[0]
    loader: Any = batch_loader(dataset, batch_size=4 * BATCH, shuffle=False)
    stages.begin("testing", len(loader))
    features: list[Any] = []
    for x, y, _ in loader:
        answers = answerer(x, unknown=True)
        for truth, output in zip(y.tolist(), answers.outputs.tolist(), strict=True):
            evaluation.confusion[names[truth], answerer.classes[0][output]] += 1
        features.append(answers.features or [])
        stages.advance()
    return evaluation, [torch.cat(block) for block in zip(*features, strict=True)]


class _Progress(SupervisedPlugin):
    def __init__(self, stages: Stages):
        super().__init__()
        self.stages, self.epoch = stages, -1

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if self.epoch != (epoch := strategy.clock.train_exp_epochs):
            self.epoch, steps = epoch, len(strategy.dataloader)
            self.stages.begin(f"epoch {epoch + 1} of {strategy.train_epochs}", steps)
        self.stages.advance()

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.stages.begin("finishing")
