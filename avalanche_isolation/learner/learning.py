"""Learning sources into a model folder, beside other processes that do the same.

Training holds no lock, unless the tasks share weights. A lesson lands if what it built
on is still the folder's, and otherwise is taught again.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from avalanche_isolation._errors import IsolationError, Problem
from avalanche_isolation.experiments.running.ray_backend import RayBackend
from avalanche_isolation.learner import choosing, weight_files
from avalanche_isolation.learner.bases import Origin
from avalanche_isolation.learner.folder import ModelFolder
from avalanche_isolation.learner.lessons import Lesson, Taught
from avalanche_isolation.learner.manifest import Manifest, network_file, task_file
from avalanche_isolation.learner.outcomes import Learned
from avalanche_isolation.learner.stores import Stored
from avalanche_isolation.learner.workers import teach_all


@dataclass
class Course:
    """One call of ``learn``.

    :param settings: The ``reading``, ``epochs``, ``seed``, ``device`` and ``progress``
        of every lesson.
    :ivar learned: What has landed, by the position of its source.
    :ivar problems: Why the others have not.
    """

    folder: ModelFolder
    backbone: Any
    image_size: Any
    trust: bool
    settings: Mapping[str, Any]
    jobs: int | None = None
    ray: RayBackend | None = None
    learned: dict[int, Learned] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    _origin: Origin | None = None

    def run(self, requests: Sequence[tuple[str, str]]) -> None:
        """Learn each pair of a task's name and a source."""
        waiting = dict(enumerate(requests))
        while waiting:
            present = self.folder.find()
            with self.folder.locked() if present and present.network else nullcontext():
                lessons = self._lessons(waiting)
                results = teach_all(list(lessons.values()), self.jobs, self.ray)
                taught = {}
                for position, result in zip(lessons, results, strict=True):
                    if isinstance(result, IsolationError):
                        self.problems += result.problems
                        del waiting[position]
                    else:
                        taught[position] = lessons[position], result
                for position in self._land(taught) if taught else ():
                    del waiting[position]

    def _lessons(self, waiting: Mapping[int, tuple[str, str]]) -> dict[int, Lesson]:
        """Those of the waiting lessons that do not depend on one another."""
        if self.folder.find() is not None:
            return self.folder.read(lambda manifest: self._planned(waiting, manifest))
        return self._planned(waiting, None)

    def _planned(
        self, waiting: Mapping[int, tuple[str, str]], manifest: Manifest | None
    ) -> dict[int, Lesson]:
        given = self.backbone, self.image_size, self.settings["reading"]["max_length"]
        if manifest is None:
            first, column = (
                next(iter(waiting.values()))[1],
                self.settings["reading"]["text_column"],
            )
            modality = choosing.modalities_of(first, column)[0]
            origin = choosing.new_origin(*given, modality, self.trust)
        else:
            choosing.check_repeated(manifest, *given, self.trust)
            origin = Origin.of(self.folder.path, manifest, self.trust)
        if self._origin and self._origin.gives_network_of(origin):
            origin = replace(origin, built=self._origin.built)
        self._origin = origin
        lessons: dict[int, Lesson] = {}
        for position, (task, source) in waiting.items():
            column = self.settings["reading"]["text_column"]
            choosing.check_modality(
                source, origin.base.modality, origin.base.name, column
            )
            if any(origin.backbone is None or e.task == task for e in lessons.values()):
                continue
            earlier = None
            if manifest is not None and (names := _built_on(manifest, task)):
                earlier = Stored.read(self.folder.path, manifest, names)
            preprocessing = manifest.preprocessing if manifest else {}
            lessons[position] = Lesson(
                task, source, origin, earlier, preprocessing, **self.settings
            )
        return lessons

    def _land(self, taught: Mapping[int, tuple[Lesson, Taught]]) -> list[int]:
        """Commit the lessons that still fit, all at once. Return their positions."""
        folder, (lesson, first) = self.folder, next(iter(taught.values()))
        origin = lesson.origin
        with folder.locked():
            before = folder.find() or Manifest(
                method="graft" if origin.backbone else "grapa-plus",
                base=origin.base,
                preprocessing=first.preprocessing,
            )
            fitting = {p: pair for p, pair in taught.items() if _fits(before, *pair)}
            if not fitting:
                return []
            after, new, files = before, origin.writers(), {}
            for position, (lesson, result) in fitting.items():
                after, files[position] = _added(after, lesson.task, result)
                new[files[position]] = weight_files.writer(result.tree)
            had = before.paths()
            replaced = folder.size(*had - after.paths())
            folder.commit(after, new)
            for position, (lesson, result) in fitting.items():
                self.learned[position] = Learned(
                    lesson.task,
                    lesson.task in before.tasks,
                    len(after.classes(lesson.task)),
                    result.part.samples or 0,
                    result.held_out.accuracy,
                    result.held_out.classes,
                    folder.size(*{files[position]} - had) - replaced,
                )
        if len(after.tasks) > 1:
            self._find_overlaps({p: pair[1] for p, pair in fitting.items()}, origin)
        return list(fitting)

    def _find_overlaps(self, landed: Mapping[int, Taught], origin: Origin) -> None:
        """Route the held-out samples among all the tasks that the model has now."""
        path = self.folder.path
        try:
            stored = self.folder.read(lambda now: Stored.read(path, now, now.tasks))
            answerer = stored.on(origin.build())
            reader = answerer.predictor.reader(
                answerer.choice.among, torch.device("cpu")
            )[0]
        except IsolationError as error:  # The new task has landed all the same.
            warnings.warn(f"Overlaps are not checked. {error}", stacklevel=2)
            return
        for position, result in landed.items():
            places = reader.score(result.features).tasks.argmax(1)
            counts = Counter(
                answerer.names[i] for i in answerer.choice.owners[places].tolist()
            )
            del counts[(learned := self.learned[position]).task]
            shares = {name: n / len(places) for name, n in counts.most_common()}
            self.learned[position] = replace(learned, overlaps=shares)


def _added(manifest: Manifest, task: str, result: Taught) -> tuple[Manifest, str]:
    """The manifest with one more part, and the file of that."""
    older, stamp = manifest.tasks.get(task, []), result.tree["id"]
    if (ids := [part.id for part in older]) and stamp in ids:  # The same data again.
        return manifest, task_file(task, ids.index(stamp))
    manifest = manifest.with_task(task, [*older, result.part])
    if result.part.id is not None:
        return manifest, task_file(task, len(older))
    return manifest.model_copy(update={"network": stamp}), network_file(stamp)


def _built_on(manifest: Manifest, task: str) -> list[str]:
    return [name for name in manifest.tasks if manifest.network or name == task]


def _fits(manifest: Manifest, lesson: Lesson, result: Taught) -> bool:
    """Whether the model is still what the lesson started from."""
    names = _built_on(manifest, lesson.task)
    then = lesson.earlier
    return (
        manifest.base.same_as(lesson.origin.base)
        and manifest.preprocessing == result.preprocessing
        and names == (then.names if then else [])
        and all(
            then and manifest.weight_files(name) == then.manifest.weight_files(name)
            for name in names
        )
    )
