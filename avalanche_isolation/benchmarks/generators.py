"""The two ways to ask for a benchmark: by its sources, and by its name."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .._errors import Problem, check_count, refusal, suggest
from ..models.backbones import Backbone
from .assembly import assemble
from .catalog import STREAMS, turns
from .info import Benchmark
from .options import MAX_EXPERIENCES, Options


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
    max_answer_length: int | None = None,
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
    :param test_fraction: The share held out of a source that has no test part. With
        0, such sources give no ``test_stream``.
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
        is ignored. ``"generation"`` and ``"tagging"``: int64 ``(N, T)``, the
        tokens of an answer or the tags of words, where -100 is ignored. These two read
        tables, and need a ``backbone``.
    :param tokenizer: For tables of text: a Hugging Face tokenizer, a model's name or
        folder, or a function from a list of texts to a dict of padded tensors. A
        batch's ``x`` is then a dict, padded to the batch's longest text.
    :param max_length: The most tokens kept of each text. By default it is the model's
        own limit, or 128 for a tokenizer that states none. A note counts the texts
        that were cut.
    :param max_answer_length: The same for answers in generation; 128 by default.
    :param text_column: The column of texts, if its name does not make it evident; or a
        name or ``None`` for each source.
    :param label_column: The same for labels, answers or tags, in tables.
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
    return assemble(Options(**locals()))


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

    A dataset is read from ``NAME.npz`` in ``data_root``, or else from its own files:

    - ``mnist``, ``fashion_mnist``, ``kmnist``, ``qmnist``: the four unpacked IDX files
      in ``MNIST/raw/``, ``FashionMNIST/raw/``, ``KMNIST/raw/`` or ``QMNIST/raw/``.
    - ``usps``: ``usps.bz2`` and ``usps.t.bz2``.
    - ``svhn``: ``train_32x32.mat`` and ``test_32x32.mat``.
    - ``cifar10``, ``cifar100``: ``cifar-10-batches-py/`` or ``cifar-100-python/``.
    - ``food101``: ``food-101/``.
    - ``tiny_imagenet``: ``tiny-imagenet-200/``, whose ``val/`` is the test set.
    - ``domainnet_DOMAIN``: ``DOMAIN/``, ``DOMAIN_train.txt`` and ``DOMAIN_test.txt`` in
      ``domainnet/``.
    - ``pacs_DOMAIN``: ``PACS/DOMAIN/CLASS/IMAGE``.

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
        problems = check_count("n_experiences", n_experiences, 1, MAX_EXPERIENCES)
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
        recipe.sources,
        recipe.scenario if scenario is None else scenario,
        channels,
        classes=recipe.classes if classes is None else classes,
        splits=recipe.splits,
        recipe=recipe,
        **options,
    )
    if chosen.modality == "text":
        remedy = "give a model for images, and no tokenizer"
        raise refusal(name, "is a stream of images, not of text", remedy)
    return assemble(chosen, problems)
