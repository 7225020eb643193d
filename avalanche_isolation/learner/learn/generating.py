"""Learning a table of prompts and answers, as a mask over a language model."""

from __future__ import annotations

import math
import warnings

import torch

from avalanche_isolation._errors import refusal
from avalanche_isolation.benchmarks import texts_of
from avalanche_isolation.engine import generation
from avalanche_isolation.engine.state import task_tree
from avalanche_isolation.evaluation.answers import answer_scores
from avalanche_isolation.learner.folder.manifest import PartEntry
from avalanche_isolation.learner.folder.tasks import portable, with_id
from avalanche_isolation.learner.learn.job import TrainedTask, TrainingJob
from avalanche_isolation.learner.learn.progress import ProgressDisplay
from avalanche_isolation.learner.outcomes import AnswerEvaluation, Changes
from avalanche_isolation.models.sequences.formats import decoding_options
from avalanche_isolation.routing.base import features_of
from avalanche_isolation.subnets import prompts
from avalanche_isolation.subnets.modules import clone
from avalanche_isolation.training import Graft

_HELD_OUT = 0.1  # Of a source that has no test part, for the report.
_BATCH = 16  # As in the studies on language models.
# Graft's mask takes about so many steps to reach its size, so a small task gets more
# epochs. It stops earlier once validation gains nothing.
_STEPS, _EPOCHS = 150, (3, 30)


def train_generator(job: TrainingJob, progress: ProgressDisplay) -> TrainedTask:
    """Train a task's only part, and score its answers to held-out prompts."""
    if job.parts:
        reason = "it is a trained mask, to which no samples can be added"
        remedy = "learn all its samples with replace=True, or pass another task="
        raise refusal(f"task {job.task!r}", reason, remedy)
    benchmark = job.benchmark(_HELD_OUT)
    (train,), (test,) = benchmark.train_stream, benchmark.test_stream
    count, (least, most) = len(train.dataset), _EPOCHS
    epochs = min(max(math.ceil(_STEPS / math.ceil(count / _BATCH)), least), most)
    progress.begin("preparing")
    network = clone(job.base.network())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        strategy = Graft(
            model=network,
            optimizer=torch.optim.SGD(network.parameters()),  # Graft never steps it.
            objective="generation",
            train_epochs=job.options.epochs or epochs,
            train_mb_size=_BATCH,
            device=job.options.device,
            plugins=[progress],
            evaluator=None,
        )
    strategy.train(train, eval_streams=[])

    progress.begin("testing")
    predictor, rows = strategy.model.predictor, test.dataset.direct
    x, form = prompts.prompts_of(rows.batch(range(len(rows)))[0]), rows.renderer.form
    tokens = generation.generate(predictor, x, **decoding_options(network, form.rules))
    scores = answer_scores(form.texts(tokens), texts_of(test)[1])
    predictor = strategy.model.cpu().predictor
    reader, _ = predictor.reader([0], torch.device("cpu"))
    tree = with_id(task_tree(predictor, 0, network))
    part = PartEntry(
        id=tree["id"],
        samples=count,
        altered=int(train.dataset.direct.renderer.altered.sum()),
        accuracy=round(scores.rouge_l, 4),
        **job.described(benchmark),
    )
    return TrainedTask(
        [part],
        portable(benchmark.info.preprocessing),
        Changes(count, 0, 0),
        [tree],
        features=features_of(reader.features, x),
        answers=AnswerEvaluation(job.task, len(rows), *scores),
    )
