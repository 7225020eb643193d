"""Learning a source by training one more subnetwork for its task.

That is the way of a network that is trained from scratch, and of a backbone whose head
is no single linear layer.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from avalanche.training.plugins import EvaluationPlugin

from avalanche_isolation import benchmarks
from avalanche_isolation._errors import refusal
from avalanche_isolation.benchmarks.sources.source import listed
from avalanche_isolation.engine.predictor import BATCH
from avalanche_isolation.engine.state import task_tree
from avalanche_isolation.learner.folder.manifest import PartEntry
from avalanche_isolation.learner.folder.memory import Memory
from avalanche_isolation.learner.folder.tasks import (
    NamedTasks,
    network_tree,
    portable,
    with_id,
)
from avalanche_isolation.learner.learn.job import (
    Samples,
    TrainedTask,
    TrainingJob,
    changes_of,
    tested,
)
from avalanche_isolation.learner.learn.progress import ProgressDisplay
from avalanche_isolation.learner.outcomes import Changes, class_mean
from avalanche_isolation.models import IsolatedModel
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.training import Graft, GRAPAPlus, LinearDecayPlugin

_HELD_OUT = 0.1  # Of a source that has no test part, for the report.
_GRAFT_EPOCHS = 5  # It stops earlier once validation gains nothing.
_SCRATCH_STEPS, _SCRATCH_EPOCHS = 800, (9, 60)  # A small task needs more epochs.
_SCRATCH_LR = 2e-3  # The studies' default for Adam. Graft sets its own.


def train_part(job: TrainingJob, progress: ProgressDisplay) -> TrainedTask:
    """Train a subnetwork, and test it on samples that no part has learned."""
    model, label = _model(job)
    benchmark, parts, tokenizer = (
        _benchmark(job, model, label),
        job.parts,
        job.base.tokenizer(),
    )
    experience, preprocessing = (
        benchmark.train_stream[0],
        portable(benchmark.info.preprocessing),
    )
    train, test = (
        Samples(e, tokenizer) for e in (experience, benchmark.test_stream[0])
    )
    names = job.names
    known = {key: names[c] for each in job.memories for key, c in each.classes.items()}
    changes = _checked_changes(job, train, known)
    if parts and not changes.new:
        return TrainedTask(parts, preprocessing, changes)
    job.check_classes(list({**names, **benchmark.info.class_names[0]}.values()))

    progress.begin("preparing")
    count = len(train.keys)
    strategy_for(job, model, count, progress).train(experience, eval_streams=[])
    predictor = model.cpu().predictor
    index = max(predictor.store.subnetworks)
    if own_file := predictor.store.sharing.independent:
        tree = with_id(task_tree(predictor, index, model.module))
    else:
        tree = network_tree(predictor, model.module)
    ids = {name: c for c, name in model.class_names[index].items()}
    learned = dict(zip(train.keys, (ids[name] for name in train.labels), strict=True))
    memory = with_id(Memory(learned).tree())
    part = PartEntry(
        id=tree["id"] if own_file else None,
        subnetwork=None if own_file else index,
        memory=memory["id"],
        classes=model.class_names[index],
        samples=changes.new,
        altered=train.altered(range(count)),
        **job.described(benchmark),
    )
    tasks = NamedTasks(predictor, {job.task: [*parts, part]}, job.options.device)
    seen = known.keys() | learned.keys()
    unseen = [place for place, key in enumerate(test.keys) if key not in seen]
    by_class, features = tested(tasks, test, unseen, progress)
    accuracy = class_mean(by_class)
    part = part.model_copy(update={"accuracy": accuracy and round(accuracy, 4)})
    network = None if own_file else tree["id"]
    return TrainedTask(
        [*parts, part],
        preprocessing,
        changes,
        [tree, memory],
        network,
        by_class,
        features,
    )


def _checked_changes(
    job: TrainingJob, train: Samples, known: dict[int, str]
) -> Changes:
    """Refuse labels that the task's trained parts would contradict."""
    again = "forget the task, and learn all its samples again"
    if old := sorted(job.renamed.keys() & {*train.labels}):
        reason = f"you have renamed its class {listed(old)} in the task"
        raise refusal(job.source, reason, f"rename it there too, or {again}")
    places, _ = train.distinct()
    changes = changes_of({key: train.labels[p] for key, p in places.items()}, known)
    if changes.relabelled:
        reason = (
            f"{changes.relabelled:,} of its samples were learned with another label, "
            f"which {job.base.entry.name} cannot unlearn"
        )
        raise refusal(job.source, reason, again)
    return changes


def router_of(job: TrainingJob) -> ClassStatistics:
    """The router of the job's folder."""
    route = job.earlier.manifest.route if job.earlier else job.base.route
    # A folder answers without task labels, and nobody knows what its later tasks are.
    return ClassStatistics("head" if route == "head" else "auto", shrink=False)


def new_model(job: TrainingJob) -> IsolatedModel:
    """A copy of the base, without tasks."""
    return IsolatedModel(clone(job.base.network()), router=router_of(job))


def _model(job: TrainingJob) -> tuple[IsolatedModel, int | None]:
    """The model to train, and the label that the task has in it."""
    model, backbone = new_model(job), job.base.backbone
    if job.earlier is None or not job.earlier.names:
        return model, None
    tasks = job.earlier.load(job.base.network())
    preprocessing = dict(job.earlier.manifest.preprocessing)
    if backbone and backbone.modality == "text":
        preprocessing["tokenizer"] = backbone.name
    store = replace(
        tasks.predictor.store, seed=torch.initial_seed(), preprocessing=preprocessing
    )
    model.engine.adopt(tasks.predictor.with_store(store))
    own = tasks.subnetworks.get(job.task)
    return model, store.get(own[0]).label if own else None


def _benchmark(job: TrainingJob, model: IsolatedModel, label: int | None) -> Any:
    if not model.subnetworks:
        return job.benchmark(_HELD_OUT)
    options = job.benchmark_options(_HELD_OUT)
    options |= {"scenario": "task"} if label is None else {"label": label}
    return benchmarks.appended_benchmark(model, job.source, **options)


def strategy_for(
    job: TrainingJob,
    model: IsolatedModel,
    samples: int,
    progress: ProgressDisplay,
    grow: bool = False,
) -> Any:
    """Graft on a backbone, and otherwise GRAPAPlus."""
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
        options["train_epochs"] = job.options.epochs or _GRAFT_EPOCHS
        return Graft(grow=grow, plugins=[progress], **options)
    least, most = _SCRATCH_EPOCHS
    epochs = min(max(_SCRATCH_STEPS // math.ceil(samples / BATCH), least), most)
    options["plugins"] = [LinearDecayPlugin(), progress]
    return GRAPAPlus(train_epochs=job.options.epochs or epochs, **options)
