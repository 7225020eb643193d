"""A benchmark of one more source, which fits a model that is trained already."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._errors import Problem, check_choice, raise_any, refusal
from ..models.backbones.text import stored_tokenizer
from .assembly import assemble
from .catalog import OBJECTIVES, SCENARIOS
from .info import Benchmark
from .options import Earlier, Options
from .preparation import check_transform
from .sources.targets import name_of

if TYPE_CHECKING:
    from ..models import IsolatedModel

_FIXED = ("image_size", "channels", "max_length", "max_answer_length", "first_label")


def appended_benchmark(
    model: IsolatedModel,
    source: Any,
    *,
    label: int | None = None,
    scenario: str | None = None,
    classes: Any = None,
    splits: int = 1,
    **options: Any,
) -> Benchmark:
    """Make a benchmark of ``source``, with the model's preprocessing and label space.

    :param model: It was trained on a benchmark of this package.
    :param label: The task label that gets more data. Classes are matched to its own by
        name, and new names get the next ids.
    :param scenario: ``"task"`` gives the source the next task label. ``"domain"`` joins
        the newest label as ``label`` does, and ``"class"`` joins it with new ids for
        all classes. By default it joins if all subnetworks, and at least two, have one
        label, as after a stream without task labels.
    :param options: Those of :func:`heterogeneous_benchmark` that the model does not
        fix. Give ``eval_transform``, or a ``tokenizer`` that is a function, again.
    :raises IsolationError: With every problem found in the options and the source.
    """
    stored = getattr(model, "preprocessing", None)
    if not stored or not model.subnetworks:
        reason = "it holds no task from a benchmark of this package"
        remedy = "give a trained IsolatedModel, or use heterogeneous_benchmark"
        raise refusal("model", reason, remedy)
    fixed = [name for name in _FIXED if options.get(name) is not None]
    raise_any(
        [Problem(name, "the model fixes it", "leave it out") for name in fixed],
        _place_problems(model.subnetworks, label, scenario),
    )
    if "tokenizer" not in stored:
        check_transform(stored, options.get("eval_transform"), "eval_transform")
    else:
        options["max_length"] = stored["max_length"]
        if options.get("tokenizer") is None and options.get("backbone") is None:
            options["tokenizer"] = stored_tokenizer(stored)
    if (objective := name_of(model.objective)) in OBJECTIVES:
        options.setdefault("objective", objective)
    scenario, earlier = _place(model, label, scenario)
    if scenario == "task":
        options["first_label"] = max(model.subnetworks.values()) + 1
    options |= {"classes": classes, "splits": splits, "earlier": earlier}
    return assemble(Options([source], scenario, **options))


def benchmark_like(
    preprocessing: Mapping[str, Any],
    source: Any,
    known: Sequence[str] = (),
    **options: Any,
) -> Benchmark:
    """Make a benchmark of one task, with a model's stored preprocessing.

    :param known: The names of the classes that the task has already.
    """
    options["max_length"] = preprocessing.get("max_length")
    earlier = Earlier(preprocessing, 0, dict(enumerate(known)), len(known))
    return assemble(
        Options([source], "domain" if known else "task", earlier=earlier, **options)
    )


def _place_problems(
    labels: Mapping[int, int], label: int | None, scenario: str | None
) -> list[Problem]:
    if scenario not in (None, *SCENARIOS):
        return check_choice("scenario", scenario, SCENARIOS)
    if label is not None and label not in labels.values():
        remedy = f"choose from {sorted(set(labels.values()))}, or leave it out"
        return [Problem("label", f"no subnetwork has the label {label!r}", remedy)]
    if label is not None and scenario == "task":
        return [Problem("label", "scenario='task' takes a new one", "leave one out")]
    return []


def _place(
    model: IsolatedModel, label: int | None, scenario: str | None
) -> tuple[str, Earlier]:
    """The scenario in which the source is added, and what it has to fit."""
    labels = list(model.subnetworks.values())
    joins = label is not None or len(labels) > len(set(labels)) == 1
    if scenario == "task" or not (joins or scenario):
        return "task", Earlier(model.preprocessing)
    joined = labels[-1] if label is None else int(label)
    own = [s for s in model.predictor.store.subnetworks.values() if s.label == joined]
    names = {c: name for s in own for c, name in (s.class_names or {}).items()}
    repeats = len(set(names.values())) < len(names)
    if repeats and (scenario == "domain" or (scenario is None and label is not None)):
        reason = f"label {joined} has several classes of one name, so none can match"
        remedy = "give scenario='class' to add them as new ones"
        raise refusal("classes", reason, remedy)
    following = 1 + max((c for s in own for c in s.classes), default=-1)
    earlier = Earlier(model.preprocessing, joined, names, following)
    return scenario or ("class" if repeats else "domain"), earlier
