"""``Learner``: the commands of a model folder, in Python."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avalanche_isolation._errors import IsolationError, check_count, raise_any, refusal
from avalanche_isolation._files import user_path
from avalanche_isolation.benchmarks.sources.source import class_name
from avalanche_isolation.learner.folder import editing
from avalanche_isolation.learner.folder.base import Base
from avalanche_isolation.learner.folder.manifest import Manifest
from avalanche_isolation.learner.folder.model_folder import ModelFolder
from avalanche_isolation.learner.folder.tasks import TaskFiles
from avalanche_isolation.learner.outcomes import Evaluation, Learned, Prediction
from avalanche_isolation.learner.predict.classifier import Classifier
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
        *sources: _Path,
        task: str | None = None,
        backbone: _Path | None = None,
        image_size: int | tuple[int, int] | None = None,
        max_length: int | None = None,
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
        """Add a task for each source, or improve the task that has its name.

        :param sources: Image folders, ``.npz`` files or tables of text. One without a
            test part holds out a tenth of its samples for the report.
        :param task: The name; by default each source's own.
        :param backbone: For the first task: a published model (``NAME`` or
            ``NAME@REVISION``) or its folder, on which :class:`Graft` learns; or
            ``"cnn"``, ``"cnn8"``, ``"lenet5"``, ``"resnet18"`` or ``"mlp"``, which
            :class:`GRAPAPlus` trains from scratch. The default is DINOv2-small for
            images and all-MiniLM-L6-v2 for text.
        :param image_size: For the first task; by default the backbone's, or 32.
        :param max_length: For the first task, the most tokens kept of a text; by
            default as many as the backbone reads.
        :param epochs: By default at most 5 on a backbone, and 9 to 60 from scratch.
        :param train_limit: The most samples to train on, and to test on.
        :param jobs: How many sources a backbone learns at once; by default the cores,
            up to 4, or 1 on a GPU.
        :param ray: Where they train, if not in processes of this machine.
        :param progress: Show progress on standard error.
        :raises IsolationError: For the sources that cannot be learned, once the others
            have been. Its ``learned`` holds the reports of those.
        """
        from avalanche_isolation.learner.learn.options import LearnOptions
        from avalanche_isolation.learner.sources import named_tasks, source_paths

        options = LearnOptions(
            backbone=backbone,
            image_size=image_size,
            max_length=max_length,
            epochs=epochs,
            train_limit=train_limit,
            seed=seed,
            text_column=text_column,
            label_column=label_column,
            skip_unreadable=skip_unreadable,
            jobs=jobs,
            progress="auto" if progress else None,
            device=self._device,
            trust_remote_code=self._trust,
        )
        # A wrong folder or name is refused before Avalanche's slow import.
        requests = named_tasks(source_paths(sources), task, self._folder.find())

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
        column: str | None = None,
    ) -> list[Prediction]:
        """Name the task and the label of each input, in their order.

        :param inputs: One input or many. Images are paths of files, folders or tables
            that list files, or bytes, open files, PIL images or arrays. For a model of
            text a string is always a text, and a table is given as a ``pathlib.Path``.
        :param task: The task of all inputs. Otherwise each one's is found.
        :param unknown: Check for inputs that are unlike every task, or unlike ``task``.
            By default this is done only without ``task``, where it costs nothing more.
        :param column: The column of the tables that holds the inputs.
        :return: An input that cannot be read has an ``error``, and no answer.
        """
        return list(self.stream(inputs, task=task, unknown=unknown, column=column))

    def stream(
        self,
        inputs: Any,
        *,
        task: str | None = None,
        unknown: bool | None = None,
        column: str | None = None,
        window: int | None = None,
    ) -> Iterator[Prediction]:
        """Like :meth:`predict`, in bounded memory, from one state of the folder.

        :param window: How many inputs are read before they are answered.
        """
        raise_any([] if window is None else check_count("window", window))
        classifier = self._classifier(task)
        modality = classifier.manifest.base.modality
        named = isinstance(inputs, str) and inputs.lower().endswith(LIST_SUFFIXES)
        if named and modality == "text":
            warnings.warn("A string is a text. Give a table as a Path.", stacklevel=3)
        learned = classifier.manifest.columns(task and class_name(task))
        batches = classifier.batches(
            items_of(inputs, modality, column, learned), window
        )
        unknown = task is None if unknown is None else unknown
        return (row for batch in batches for row in classifier.answer(batch, unknown))

    def evaluate(
        self,
        *sources: _Path,
        task: str | None = None,
        page: _Path | None = None,
        text_column: str | None = None,
        label_column: str | None = None,
    ) -> list[Evaluation]:
        """Count the answers to labelled samples, laid out as for :meth:`learn`.

        :param sources: Of each, the test part is used, or all if it has none.
        :param task: Their task. By default it is the one that has a source's name, or
            else the only one that has its classes.
        :param page: An HTML file for the confusion matrices and the surest mistakes.
        """
        from avalanche_isolation.learner.predict import evaluation
        from avalanche_isolation.learner.predict.page import write_page
        from avalanche_isolation.learner.sources import source_paths

        if page is not None and user_path(page).suffix.lower() not in (".html", ".htm"):
            raise refusal(str(page), "it is no name for a page", "end it in .html")
        every, evaluations = self._classifier(None), []
        manifest, columns = every.manifest, (text_column, label_column)
        chooses = every.tasks.predictor.routes and len(manifest.tasks) > 1
        for path in source_paths(sources):
            source = evaluation.open_labelled(path, manifest, task, *columns)
            name = task or evaluation.task_of(path, source.classes, manifest)
            own, routed = self._classifier(name), every if chooses else None
            evaluations.append(evaluation.evaluate(source, own, routed))
        if page is not None:
            write_page(page, self._folder.path.absolute().name, evaluations)
        return evaluations

    def export(self, path: _Path, *, task: str | None = None) -> list[Path]:
        """Write a model that runs without this package. Return its files.

        :param path: ``NAME.onnx``, beside which ``NAME.json`` gives the class names and
            the preprocessing. Any other path is a new folder, which gets one task as an
            ordinary model of timm, transformers or sentence-transformers.
        :param task: The only task to write. Otherwise the graph chooses among all.
        """
        from avalanche_isolation.learner.export.library import export_task
        from avalanche_isolation.learner.export.onnx import export_onnx

        folder, path = self._folder.path, user_path(path)
        if self._device != "cpu":
            on_cpu = Learner(folder, device="cpu", trust_remote_code=self._trust)
            return on_cpu.export(path, task=task)
        if path.resolve().is_relative_to(folder.resolve()):
            raise refusal(str(path), "it is inside the model's folder", "give another")
        if path.suffix.lower() == ".onnx":
            return export_onnx(self._classifier(task), path, unknown=task is None)
        return export_task(self._classifier(task), path)

    def forget(self, task: str, *, last: bool = False) -> None:
        """Remove a task. On a backbone, that leaves the model that never learned it.

        :param last: Undo only the newest :meth:`learn` of it.
        """
        editing.forget(self._folder, class_name(task), last, self._trust)

    def merge(self, *others: _Path) -> list[str]:
        """Add the tasks of other folders on the same backbone, as if learned here.

        :return: The names of the tasks that are new or improved.
        """
        if not others:
            raise refusal("merge", "there is no folder to add", "give at least one")
        return editing.merge(self._folder, list(map(ModelFolder, others)))

    def _classifier(self, task: str | None) -> Classifier:
        """One task or all, as the folder holds them now."""
        task, path = None if task is None else class_name(task), self._folder.path

        def read(manifest: Manifest) -> Classifier:
            kept = {k: v for k, v in self._loaded.items() if v.manifest == manifest}
            if task in kept:
                return kept[task]
            if not manifest.tasks:
                raise refusal(str(path), "it holds no task", "learn one first")
            names = manifest.tasks if task is None else [task]
            files = TaskFiles.read(path, manifest, names)
            self._base = Base.read(path, manifest, self._trust).reusing(self._base)
            classifier = Classifier(files, self._base, self._device)
            # Each may hold dense weights, so only one task stays beside them all.
            kept = {k: v for k, v in kept.items() if None in (k, task)}
            self._loaded = kept | {task: classifier}
            return classifier

        return self._folder.read(read)
