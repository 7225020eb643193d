"""``Learner``: the commands of a model folder, in Python."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avalanche_isolation._errors import (
    IsolationError,
    check_count,
    check_number,
    raise_any,
    refusal,
)
from avalanche_isolation._files import user_path
from avalanche_isolation._text_table import one_line
from avalanche_isolation.benchmarks.sources.source import Source, class_name
from avalanche_isolation.learner import in_memory
from avalanche_isolation.learner.folder import editing, merging
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.manifest import Manifest
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles
from avalanche_isolation.learner.outcomes import (
    AnswerEvaluation,
    Evaluation,
    Learned,
    Mistake,
    Prediction,
)
from avalanche_isolation.learner.predict.classifier import Classifier
from avalanche_isolation.learner.predict.generator import Generator
from avalanche_isolation.learner.predict.inputs import LIST_SUFFIXES, items_of
from avalanche_isolation.subnets.devices import choose_device

if TYPE_CHECKING:
    from avalanche_isolation.experiments.running.ray_backend import RayBackend

_Path = str | os.PathLike[str]


class Learner:
    """A model folder that learns tasks from image folders or tables of text.

    Every call works on the folder as it is then, whoever has changed it.

    :param folder: It need not exist before the first :meth:`learn`.
    :param device: ``"auto"`` is CUDA or else MPS, where there is one.
    :param trust_remote_code: Run the code that a published backbone brings along.
    """

    def __init__(
        self, folder: _Path, *, device: str = "auto", trust_remote_code: bool = False
    ):
        self._folder = ModelFolder(folder)
        self._device, self._trust = choose_device(str(device)), trust_remote_code
        self._base: Base | None = None
        self._loaded: dict[str | None, Classifier] = {}

    def __repr__(self) -> str:
        return f"Learner({str(self._folder.path)!r})"

    @property
    def tasks(self) -> dict[str, list[str]]:
        """The names of each task's classes."""
        if (manifest := self._folder.find()) is None:
            return {}
        return {name: list(manifest.classes(name).values()) for name in manifest.tasks}

    def learn(
        self,
        *sources: Any,
        task: str | None = None,
        replace: bool = False,
        backbone: _Path | None = None,
        objective: str | None = None,
        image_size: int | tuple[int, int] | None = None,
        max_length: int | None = None,
        max_answer_length: int | None = None,
        epochs: int | None = None,
        train_limit: int | None = None,
        seed: int = 0,
        text_column: str | None = None,
        label_column: str | None = None,
        skip_unreadable: bool = False,
        jobs: int | None = None,
        ray: RayBackend | None = None,
        progress: bool = False,
    ) -> list[Learned]:
        """Add a task for each source, or add to the task that has its name.

        A sample that the task knows is skipped, or moved if its label has changed. In a
        task that grows, copies of a sample count once, with their commonest label. If
        no label is the commonest, they are left out, with a warning.

        :param sources: Image folders, ``.npz`` files or tables of text; or data frames,
            Hugging Face datasets or lists of ``(input, label)`` pairs.
        :param task: The name; by default each source's own.
        :param replace: Learn the task from these sources alone.
        :param backbone: For the first task: a published model (``NAME`` or
            ``NAME@REVISION``) or its folder, which stays as it is; or
            ``"cnn"``, ``"cnn8"``, ``"lenet5"``, ``"resnet18"`` or ``"mlp"``, which
            :class:`GRAPAPlus` trains from scratch. The default is DINOv2-small for
            images and all-MiniLM-L6-v2 for text.
        :param objective: For the first task: ``"generation"`` learns tables of
            ``input`` and ``output`` on a language model. By default tasks classify.
        :param image_size: For the first task; by default the backbone's, or 32.
        :param max_length: For the first task, the most tokens kept of a text; by
            default as many as the backbone reads.
        :param max_answer_length: The same for a generated answer; 128 by default.
        :param epochs: From scratch, 9 to 60 by default. On a backbone, a new task tries
            a mask of :class:`Graft` for at most so many. By default it does so for 5,
            if the backbone alone gets much wrong and the classes are large enough. A
            task that generates takes 3 to 30 by default.
        :param train_limit: The most samples to train on, and to test on.
        :param jobs: How many sources a backbone learns at once; by default the cores,
            up to 4, or 1 on a GPU.
        :param ray: Where they train, if not in processes of this machine.
        :param progress: Show progress on standard error.
        :raises IsolationError: For the sources that cannot be learned, once the others
            have been. Its ``learned`` holds the reports of those.
        """
        from avalanche_isolation.learner.learn.options import LearnOptions
        from avalanche_isolation.learner.sources import named_tasks

        options = LearnOptions(
            backbone=backbone,
            image_size=image_size,
            objective=objective,
            max_length=max_length,
            max_answer_length=max_answer_length,
            epochs=epochs,
            train_limit=train_limit,
            seed=seed,
            text_column=text_column,
            label_column=label_column,
            skip_unreadable=skip_unreadable,
            replace=bool(replace),
            jobs=jobs,
            progress="auto" if progress else None,
            device=self._device,
            trust_remote_code=self._trust,
        )
        with in_memory.opened(sources) as given:
            if task is None and given.in_memory():
                raise refusal("task", "a source in memory has no name", "pass task=")
            # A wrong folder or name is refused before Avalanche's slow import.
            requests = named_tasks(given.paths, task, self._folder.find())

            from avalanche_isolation.learner.learn.call import LearnCall

            call = LearnCall(self._folder, requests, options, ray, self._base)
            call.run()
            self._base = call.base
            learned = [report for _, report in sorted(call.learned.items())]
            if problems := [p for own in call.problems.values() for p in own]:
                error = IsolationError(dict.fromkeys(problems))
                vars(error)["learned"] = learned
                raise error
        return learned

    def predict(
        self,
        inputs: Any,
        *,
        task: str | None = None,
        unknown: bool | None = None,
        unknown_rate: float | None = None,
        base_if_unknown: bool = False,
        column: str | None = None,
    ) -> list[Prediction]:
        """Name the task and the label of each input, in their order.

        :param inputs: One input or many. Images are paths of files, folders or tables
            that list files, or bytes, open files, PIL images or arrays. For a model of
            text a string is always a text, and a table is given as a ``pathlib.Path``.
        :param task: The task of all inputs. Otherwise each one's is found.
        :param unknown: Check for inputs that are unlike every task, or unlike ``task``.
            By default this is done only without ``task``, where it costs nothing more.
        :param unknown_rate: The share of genuine inputs that the check may flag; about
            0.03 by default. A higher one catches more foreign inputs.
        :param base_if_unknown: In generation, the untouched backbone answers those.
        :param column: The column of the tables that holds the inputs.
        :return: An input that cannot be read has an ``error``, and no answer.
        """
        return list(
            self.stream(
                inputs,
                task=task,
                unknown=unknown,
                unknown_rate=unknown_rate,
                base_if_unknown=base_if_unknown,
                column=column,
            )
        )

    def stream(
        self,
        inputs: Any,
        *,
        task: str | None = None,
        unknown: bool | None = None,
        unknown_rate: float | None = None,
        base_if_unknown: bool = False,
        column: str | None = None,
        window: int | None = None,
    ) -> Iterator[Prediction]:
        """Like :meth:`predict`, in bounded memory, from one state of the folder.

        :param window: How many inputs are read before they are answered.
        """
        raise_any(
            [] if window is None else check_count("window", window),
            []
            if unknown_rate is None
            else check_number("unknown_rate", unknown_rate, "(0, 1)"),
        )
        classifier = self._classifier(task)
        answer = classifier.answer
        if isinstance(classifier, Generator):
            answer = partial(classifier.answer, base_if_unknown=base_if_unknown)
        elif base_if_unknown:
            raise refusal("base_if_unknown", "it is for generation", "leave it out")
        modality = classifier.manifest.base.modality
        named = isinstance(inputs, str) and inputs.lower().endswith(LIST_SUFFIXES)
        if named and modality == "text":
            warnings.warn("A string is a text. Give a table as a Path.", stacklevel=3)
        learned = classifier.manifest.columns(task and class_name(task))
        batches = classifier.batches(
            items_of(inputs, modality, column, learned), window
        )
        unknown = (task is None or bool(unknown_rate)) if unknown is None else unknown
        return (
            row for batch in batches for row in answer(batch, unknown, unknown_rate)
        )

    def evaluate(
        self,
        *sources: Any,
        task: str | None = None,
        page: _Path | None = None,
        text_column: str | None = None,
        label_column: str | None = None,
    ) -> list[Evaluation] | list[AnswerEvaluation]:
        """Count the answers to labelled samples, laid out as for :meth:`learn`.

        :param sources: Of each, the test part is used, or all if it has none.
        :param task: Their task. By default it is the one that has a source's name, or
            else the only one that has its classes.
        :param page: An HTML file for the confusion matrices and the surest mistakes.
            For a model that generates, it shows the worst answers.
        """
        from avalanche_isolation.learner.predict.answers import evaluate_answers
        from avalanche_isolation.learner.predict.evaluation import evaluate
        from avalanche_isolation.learner.predict.page import check_page, write_answers

        check_page(page)
        columns = text_column, label_column
        if (manifest := self._with_tasks(self._folder.manifest())).generates:
            with in_memory.opened(sources) as given:
                found = [
                    evaluate_answers(path, manifest, task, columns, self._classifier)
                    for path in given.paths
                ]
            if page is not None:
                write_answers(page, self._folder.path.absolute().name, found)
            return found

        def measure(source: Source, name: str) -> Evaluation:
            every = self._classifier(None)
            chooses = every.tasks.predictor.routes and len(every.tasks.names) > 1
            return evaluate(source, self._classifier(name), every if chooses else None)

        return self._measured(measure, sources, task, columns, page)

    def audit(
        self,
        source: Any,
        *,
        task: str | None = None,
        page: _Path | None = None,
        text_column: str | None = None,
        label_column: str | None = None,
    ) -> list[Mistake]:
        """List the labels of a source that are probably wrong, the worst first.

        Each sample is answered by a classifier that was fitted without it, so the task
        may have learned the source already. The options are those of :meth:`evaluate`.

        :return: Rows of ``input``, its ``truth`` in the source, and the ``label`` that
            it should have with ``probability``.
        """
        from avalanche_isolation.learner.predict.audit import audit

        if self._folder.manifest().generates:
            reason = "it is for classes, and this model generates"
            raise refusal(
                "audit", reason, "use evaluate, which lists the worst answers"
            )

        def measure(source: Source, name: str) -> Evaluation:
            def read(manifest: Manifest) -> tuple[Classifier, TaskFiles]:
                manifest.growing_part(name, "no sample can be left out of it")
                files = TaskFiles.read(self._folder.path, manifest, [name], [name])
                return Classifier(files, self._base_of(manifest), self._device), files

            classifier, files = self._folder.read(read)
            return audit(source, classifier, *files.memories(name))

        columns = text_column, label_column
        found = self._measured(measure, [source], task, columns, page, audit=True)
        return [mistake for each in found for mistake in each.mistakes]

    def _measured(
        self,
        measure: Callable[[Source, str], Evaluation],
        sources: Sequence[Any],
        task: str | None,
        columns: tuple[str | None, str | None],
        page: _Path | None,
        audit: bool = False,
    ) -> list[Evaluation]:
        """Open labelled sources, measure each one's task on it, and write the page."""
        from avalanche_isolation.learner.predict import evaluation
        from avalanche_isolation.learner.predict.page import check_page, write_page

        check_page(page)
        manifest, found = self._with_tasks(self._folder.manifest()), []
        with in_memory.opened(sources) as given:
            for path in given.paths:
                source = evaluation.open_labelled(path, manifest, task, *columns)
                name = task or evaluation.task_of(path, source.classes, manifest)
                found.append(measure(source, class_name(name)))
            if page is not None:
                write_page(page, self._folder.path.absolute().name, found, audit)
        for each in found:
            each.mistakes = [
                m._replace(input=given.original(m.input)) for m in each.mistakes
            ]
        return found

    def export(
        self, path: _Path, *, task: str | None = None, adapter: bool = False
    ) -> list[Path]:
        """Write a model that runs without this package. Return its files.

        An ONNX graph's description, of ``version`` 2, names its ``inputs`` and
        ``outputs``. The outputs ``task`` and ``label`` are positions in its ``tasks``
        and ``labels``. Its ``preprocessing`` says how to prepare an input:

        - For a text, put any ``prompt`` before it, apply ``lowercase`` if that is set,
          and encode it with the ``tokenizer`` file, which cuts and pads.
        - Resize an image with the filter ``resize`` until it covers ``resize_to``, or
          else ``image_size``. If ``crop`` is ``none``, stretch it to that size. Keep
          the central ``image_size``, and round the margin as ``crop_rounding`` says. An
          image that is over ``max_aspect`` times too wide or tall is instead stretched
          straight to ``image_size``. Apply any ``channel_order``, divide by 255,
          subtract ``mean`` and divide by ``std``.

        :param path: ``NAME.onnx``, beside which ``NAME.json`` gives the class names and
            the preprocessing. Any other path is a new folder, which gets one task as an
            ordinary model of timm, transformers or sentence-transformers.
        :param task: The only task to write. Otherwise the graph chooses among all.
        :param adapter: Write a task that generates as an adapter of PEFT.
        """
        from avalanche_isolation.learner.export.generator import export_generator
        from avalanche_isolation.learner.export.library import export_task
        from avalanche_isolation.learner.export.onnx import export_onnx

        folder, path = self._folder.path, user_path(path)
        if self._device != "cpu":
            on_cpu = Learner(folder, device="cpu", trust_remote_code=self._trust)
            return on_cpu.export(path, task=task, adapter=adapter)
        if path.resolve().is_relative_to(folder.resolve()):
            raise refusal(str(path), "it is inside the model's folder", "give another")
        if self._folder.manifest().generates:
            return export_generator(self._classifier(task), path, adapter)
        if adapter:
            raise refusal("adapter", "it is for generation", "leave it out")
        if path.suffix.lower() == ".onnx":
            return export_onnx(self._classifier(task), path, unknown=task is None)
        return export_task(self._classifier(task), path)

    def forget(
        self, task: str, *, last: bool = False, label: str | None = None
    ) -> None:
        """Remove a task. On a backbone, that leaves the model that never learned it.

        :param last: Only undo its newest change: one call of :meth:`learn`,
            :meth:`rename`, :meth:`merge`, or this method with ``label``.
        :param label: Only remove this class.
        """
        if label is None:
            editing.forget(self._folder, class_name(task), last, self._trust)
        elif last:
            raise refusal("forget", "it got both last and label", "give one of the two")
        else:
            editing.forget_label(
                self._folder, class_name(task), class_name(label), self._trust
            )

    def rename(self, task: str, old: str, new: str) -> None:
        """Rename a class. Onto an existing class, that merges the two.

        Later sources may go on using the old name.
        """
        task, old, new = map(class_name, (task, old, new))
        if not new.strip() or one_line(new).strip() != new:
            remedy = "give one line, without spaces around it"
            raise refusal("rename", f"{new!r:.60} is no name for a class", remedy)
        editing.rename(self._folder, task, old, new, self._trust)

    def merge(self, *others: _Path) -> list[str]:
        """Add the tasks of other folders on the same backbone, as if learned here.

        Two tasks of one name are joined, if they have the same mask and no sample in
        common, or if one has all the other's samples.

        :return: The names of the tasks that are new or have grown.
        """
        if not others:
            raise refusal("merge", "there is no folder to add", "give at least one")
        return merging.merge(self._folder, list(map(ModelFolder, others)), self._trust)

    def _with_tasks(self, manifest: Manifest) -> Manifest:
        if not manifest.tasks:
            raise refusal(str(self._folder.path), "it holds no task", "learn one first")
        return manifest

    def _base_of(self, manifest: Manifest) -> Base:
        base = Base.read(self._folder.path, manifest, self._trust)
        self._base = base.reusing(self._base)
        return self._base

    def _classifier(self, task: str | None) -> Classifier:
        """One task or all, as the folder holds them now."""
        task, path = None if task is None else class_name(task), self._folder.path

        def read(manifest: Manifest) -> Classifier:
            kept = {k: v for k, v in self._loaded.items() if v.manifest == manifest}
            if task in kept:
                return kept[task]
            names = self._with_tasks(manifest).tasks if task is None else [task]
            files = TaskFiles.read(path, manifest, names)
            kind = Generator if manifest.generates else Classifier
            classifier = kind(files, self._base_of(manifest), self._device)
            # Each may hold dense weights, so only one task stays beside them all.
            kept = {k: v for k, v in kept.items() if None in (k, task)}
            self._loaded = kept | {task: classifier}
            return classifier

        return self._folder.read(read)
