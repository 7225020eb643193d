"""The two ways to ask for a benchmark: by its sources, and by its name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from .._errors import IsolationError, Problem, raise_any, refusal, suggest
from ..models.backbones import Backbone
from .assembly import assemble
from .catalog import OBJECTIVES, STREAMS, Stream, turns
from .info import Benchmark
from .options import MAX_EXPERIENCES, Options, check_range
from .selection import select
from .sources.labelled_tables import Reading, open_texts
from .sources.labels import as_whole_number, respelled
from .sources.resolve import locate, open_source
from .sources.source import Source, class_name, listed
from .sources.torch_datasets import is_dataset

T = TypeVar("T")
_MAX_CLASSES = 1_000_000


def heterogeneous_benchmark(
    sources: Sequence[Any],
    *,
    scenario: str = "task",
    data_root: str | os.PathLike[str] | None = None,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    train_limit: int | None = None,
    test_limit: int | None = None,
    seed: int = 0,
    validation: float = 0.0,
    test_fraction: float = 0.2,
    classes: Sequence[Any] | None = None,
    splits: int | Sequence[int] = 1,
    order: Sequence[int] | str | None = None,
    augment: bool | str = False,
    download: bool = False,
    skip_unreadable: bool = False,
    first_label: int = 0,
    objective: str = "classification",
    tokenizer: Any = None,
    max_length: int | None = None,
    text_column: str | Sequence[str | None] | None = None,
    label_column: str | Sequence[str | None] | None = None,
    backbone: str | os.PathLike[str] | Backbone | None = None,
    train_transform: Callable[[Any], Any] | None = None,
    eval_transform: Callable[[Any], Any] | None = None,
    cache: bool | None = None,
) -> Benchmark:
    """Make an Avalanche benchmark with one experience for each source.

    Without a ``backbone``, the pixels of every source are scaled to [-1, 1], because a
    normalisation for each source would give its task away.

    Images are augmented and normalised a batch at a time, except in concatenated
    datasets such as a replay buffer. In a loop of your own, give the ``DataLoader``
    ``collate_fn=dataset.collate_fn`` for the same speed.

    A segmentation mask is cropped and augmented with its image, and resized by nearest
    neighbour. Borders that a shift uncovers become 255. Segmentation takes no
    transforms. ``classes``, ``splits`` and the class scenario are for classification
    only.

    :param sources: Each is a known name, the path of an image folder, an ``.npz``
        file or a table of image files, a PyTorch dataset, or a ``(train, test)`` pair
        of datasets. With a ``tokenizer`` or a ``backbone`` for text, each is a table
        of texts. A folder of tables named ``train`` and ``test`` serves for either.
    :param scenario: ``"task"``: task labels 0, 1, ..., and classes from 0 in each task.
        ``"domain"``: one label space, matched by class name. ``"class"``: one growing
        label space. The last two label every task 0.
    :param data_root: The folder of the known sources; ``data`` by default. A relative
        path that does not exist is also looked for there.
    :param image_size: The side, or the height and width, to which the centre of each
        image is resized: by default the backbone's, or else 32.
    :param channels: 3 for colour, the default, or 1 for grey.
    :param train_limit: The most training images from each source, validation included.
        They keep the proportions of its classes, with at least one of each.
    :param test_limit: The most test images from each source.
    :param seed: Decides every subset, split and order of samples.
    :param validation: The share of the training images that form ``valid_stream``.
    :param test_fraction: The share held out of a source that has no test part.
    :param classes: The class names to keep; or, for each source, a list or ``None``.
    :param splits: The number of experiences among which a source's classes are shared
        out, in order; or one such number for each source.
    :param order: A permutation of the experiences, or ``"reversed"``.
    :param augment: ``True`` shifts training images at random by up to an eighth of
        their side. ``"flip"`` also mirrors half of them.
    :param download: Fetch the known sources that are not in ``data_root``.
    :param skip_unreadable: Leave out, and count, the files that cannot be decoded,
        and the rows of a table that lack a text or a label.
    :param first_label: The first task label in the task scenario. To add tasks to a
        model that has learned three, pass 3.
    :param objective: What ``y`` is in a batch ``[x, y, t]``. ``"classification"``:
        int64 ``(N,)``. ``"regression"``: float32 ``(N, K)``. ``"multilabel"``: float32
        zeros and ones, ``(N, K)``. ``"segmentation"``: int64 ``(N, H, W)``, where 255
        is ignored.
    :param tokenizer: For tables of text: a Hugging Face tokenizer, a model's name or
        folder, or a function from a list of texts to a dict of padded tensors. A
        batch's ``x`` is then a dict, padded to the batch's longest text.
    :param max_length: The most tokens kept of each text. By default it is the model's
        own limit, or 128 for a tokenizer that states none. A note counts the texts
        that were cut.
    :param text_column: The column of texts, if its name does not make it evident; or a
        name or ``None`` for each source.
    :param label_column: The same for the labels, in tables of texts or of images.
    :param backbone: A published model's name, a model's folder, or a
        :class:`~avalanche_isolation.models.Backbone`. Inputs get its size, crop and
        normalisation, or its tokenizer.
    :param train_transform: Called on a training image, as a PIL image of its own
        size, each time that it is used. A float tensor that it returns is the input.
        An image is resized and normalised as usual.
    :param eval_transform: The same for evaluation, and for training if there is no
        ``train_transform``.
    :param cache: Keep the resized images in a file; otherwise each batch reads the
        originals. By default a source is cached if that takes at most 1 GiB and there
        is no transform.
    :raises IsolationError: With every problem found in the options and the sources.
    """
    pair = isinstance(sources, tuple) and len(sources) == 2 and is_dataset(sources[0])
    if pair or not isinstance(sources, list | tuple) or not sources:
        remedy = 'give a list, such as ["mnist", "photos", (train_set, test_set)]'
        raise refusal("sources", "is not a list of one or more sources", remedy)
    options = Options(
        scenario=scenario,
        channels=channels,
        data_root=data_root,
        image_size=image_size,
        train_limit=train_limit,
        test_limit=test_limit,
        seed=seed,
        validation=validation,
        test_fraction=test_fraction,
        order=order,
        augment=augment,
        download=download,
        skip_unreadable=skip_unreadable,
        first_label=first_label,
        objective=objective,
        tokenizer=tokenizer,
        max_length=max_length,
        text_column=text_column,
        label_column=label_column,
        backbone=backbone,
        train_transform=train_transform,
        eval_transform=eval_transform,
        cache=cache,
    )
    return build(sources, classes, splits, Stream("", scenario, ()), options.opened())


def named_benchmark(
    name: str,
    *,
    n_experiences: int | None = None,
    scenario: str | None = None,
    channels: int | None = None,
    classes: Sequence[Any] | None = None,
    **options: Any,
) -> Benchmark:
    """Make one of the named streams, such as ``"digits"`` or ``"mfkt"``.

    ``avalanche-isolation list`` describes every stream. A stream never replaces a
    missing dataset with another.

    - ``mfkt``, ``qscf`` and ``mucf`` have a task for each of four datasets. ``mucf`` is
      a stand-in for ``qscf``. With the suffix ``-r1``, each dataset's classes are cut
      into five tasks, and with ``-r2`` the same twenty tasks are taken from the
      datasets in turn. These are our reading of GRAPA's streams C, R1 and R2.
    - ``domainnet`` has the first ten classes, because the AdaptCL paper does not name
      its ten. Pass ``classes`` for others.
    - The MNIST streams have one channel. ``permuted-mnist``, ``rotated-mnist`` and
      ``split-mnist`` use the customary mean and deviation, 0.1307 and 0.3081.
    - ``mnist-mild`` rotates each image by its own fixed angle of 0 to 45 degrees.
      ``rotated-mnist`` turns a whole experience by one angle, and spreads the angles
      evenly below 180 degrees.

    :param n_experiences: The length of ``permuted-mnist``, ``rotated-mnist`` or a
        ``split-`` stream.
    :param scenario: Replaces the stream's own, as do ``channels`` and ``classes``.
    :param options: The other options of :func:`heterogeneous_benchmark`, except
        ``splits``, ``objective`` and those for text.
    """
    if name not in STREAMS:
        raise refusal(name, "is not a stream", suggest(name, STREAMS))
    recipe = STREAMS[name]
    problems = []
    if options.setdefault("objective", recipe.objective) != recipe.objective:
        reason = f"{name} is a stream for {recipe.objective}"
        raise refusal("objective", reason, "leave it out")
    if n_experiences is not None:
        problems = check_range("n_experiences", n_experiences, 1, MAX_EXPERIENCES)
        if recipe.length is None:
            reason = f"{name} has a fixed length"
            problems = [Problem("n_experiences", reason, "leave it out")]
        elif not problems and recipe.length == "splits":
            recipe = replace(recipe, splits=n_experiences)
        elif not problems and recipe.length == "angles":
            recipe = replace(recipe, variants=turns(n_experiences))
        elif not problems:
            recipe = replace(recipe, variants=recipe.variants[:1] * n_experiences)
    if channels is None and options.get("backbone") is None:
        channels = recipe.channels
    chosen = Options(
        recipe.scenario if scenario is None else scenario, channels, **options
    ).opened()
    if chosen.tokenizer is not None:
        remedy = "give a model for images, and no tokenizer"
        raise refusal(name, "is a stream of images, not of text", remedy)
    if set(recipe.variants) != {"plain"}:
        reason = f"{name} changes the cached pixels"
        given = chosen.transforms + ["cache"] * (chosen.cache is False)
        problems += [Problem(option, reason, "leave it out") for option in given]
        chosen = chosen if given else replace(chosen, cache=True)
    classes = recipe.classes if classes is None else classes
    return build(recipe.sources, classes, recipe.splits, recipe, chosen, problems)


def build(
    sources: Sequence[Any],
    classes: Any,
    splits: Any,
    recipe: Stream,
    options: Options,
    earlier: Sequence[Problem] = (),
) -> Benchmark:
    """Check the request, with its ``earlier`` problems, and read its sources."""
    problems = [*earlier, *options.problems()]
    subsets = _subsets(classes, len(sources), problems)
    counts = _counts(splits, len(sources), problems)
    if options.objective in OBJECTIVES[1:]:
        given = {"classes": classes is not None, "splits": max(counts, default=1) > 1}
        reason = f"chooses samples by class, which {options.objective} cannot"
        problems += [Problem(n, reason, "leave it out") for n in given if given[n]]
    if counts:
        problems += options.order_problems(sum(counts) * len(recipe.variants))
    # Fetch nothing for a request that is bound to fail; read by no unknown objective.
    if options.download or options.objective not in OBJECTIVES:
        raise_any(problems)
    opened = _each(list(_openers(sources, subsets, options, problems)), problems)
    opened = list(_matched(opened, subsets, options))
    places = [source.name for source in opened]
    check = partial(_class_problems, places, subsets, options.scenario)
    raise_any(check([source.classes for source in opened]))
    pairs = zip(opened, subsets, strict=True)
    selections = _each([partial(select, *pair, options) for pair in pairs], [])
    raise_any(check([selection.classes for selection in selections]))
    return assemble(selections, counts, recipe, options)


def _openers(
    sources: Sequence[Any],
    subsets: Sequence[tuple[str, ...] | None],
    options: Options,
    problems: list[Problem],
) -> Iterator[Callable[[], Source]]:
    root = Path(options.data_root or "data").expanduser()
    texts = _columns("text_column", options.text_column, len(sources), problems)
    labels = _columns("label_column", options.label_column, len(sources), problems)
    learned = list(options.earlier.names.values()) if options.earlier else []
    each = zip(sources, texts, labels, subsets or [None] * len(sources), strict=False)
    for position, (source, text, label, subset) in enumerate(each):
        reading = Reading(text, label, known=learned, subset=bool(subset))
        if options.tokenizer is None:
            where = root, options.download, reading
            yield partial(open_source, position, source, options.objective, *where)
        else:
            yield partial(open_texts, position, locate(source, root), reading)


def _matched(
    sources: Sequence[Source], subsets: Sequence[Any], options: Options
) -> Iterator[Source]:
    """Spell each class as the user's subset, the model or an earlier domain does."""
    shared = options.scenario == "domain" and options.objective == "classification"
    seen: list[str] = []
    for source, subset in zip(sources, subsets, strict=True):
        if shared and options.earlier:
            source = respelled(source, list(options.earlier.names.values()))
        yield (source := respelled(source, subset or {*seen}, as_whole_number))
        seen += source.classes if shared else ()


def _columns(option: str, value: Any, count: int, problems: list[Problem]) -> list[Any]:
    names = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(names) == count and all(isinstance(name, str | None) for name in names):
        return names
    remedy = "give a column's name, or a name or None for each source"
    problems.append(Problem(option, f"{value!r} names no columns", remedy))
    return []


def _class_problems(
    places: Sequence[str],
    subsets: Sequence[tuple[str, ...] | None],
    scenario: str,
    classes: Sequence[tuple[str, ...]],
) -> Iterator[Problem]:
    """Check the subsets against the sources' classes, where those are known yet."""
    if scenario == "domain" and len(set(subsets)) == 1:
        # A class that only some domains lack is reported later, not refused.
        shared = tuple(dict.fromkeys(name for own in classes for name in own))
        places, subsets = ["the stream"], subsets[:1]
        classes = [shared if all(classes) else ()]
    for place, subset, own in zip(places, subsets, classes, strict=True):
        if own and (unknown := [name for name in subset or () if name not in own]):
            reason = f"has no class {listed(unknown)}"
            yield Problem(place, reason, f"choose from {listed(own)}")


def _each(steps: Sequence[Callable[[], T]], problems: list[Problem]) -> list[T]:
    """Take every step, so that one error names all that is wrong with all of them."""
    results = []
    for step in steps:
        try:
            results.append(step())
        except IsolationError as error:
            problems += error.problems
    raise_any(problems)
    return results


def _subsets(
    classes: Any, count: int, problems: list[Problem]
) -> list[tuple[str, ...] | None]:
    def is_subset(value: Any) -> bool:
        listlike = isinstance(value, list | tuple | range)
        return (
            listlike
            and 0 < len(value) <= _MAX_CLASSES
            and all(isinstance(c, str | Integral) for c in value)
        )

    def names(value: Any) -> tuple[str, ...] | None:
        return value and tuple(dict.fromkeys(map(class_name, value)))

    if classes is None or is_subset(classes):
        return [names(classes)] * count
    each = isinstance(classes, list | tuple) and len(classes) == count
    if each and all(subset is None or is_subset(subset) for subset in classes):
        return [names(subset) for subset in classes]
    remedy = f"give a list of class names, or {count} entries, each such a list or None"
    problems.append(Problem("classes", f"{classes!r} names no subset", remedy))
    return []


def _counts(splits: Any, count: int, problems: list[Problem]) -> list[int]:
    counts = list(splits) if isinstance(splits, list | tuple) else [splits] * count
    found = [
        problem
        for value in counts
        for problem in check_range("splits", value, 1, MAX_EXPERIENCES)
    ]
    if len(counts) != count:
        reason = f"has {len(counts)} entries for {count} sources"
        found = [Problem("splits", reason, "give one number, or one for each source")]
    problems += found[:1]
    return [] if found else counts
