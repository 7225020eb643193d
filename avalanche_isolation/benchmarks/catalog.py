"""The named streams. The command line reads this module, so it imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

SCENARIOS = ("task", "domain", "class")
OBJECTIVES = (
    *("classification", "regression", "multilabel", "segmentation"),
    *("generation", "tagging"),
)
TURNED = "turned by "  # A variant, which ends in its angle.


@dataclass(frozen=True)
class Stream:
    """The recipe of a stream.

    :param variants: One experience for each of these views of a source.
    :param splits: The number of experiences that share out a source's classes.
    :param interleaved: Take the sources' experiences in turn, not source by source.
    :param length: What ``n_experiences`` sets: ``"variants"``, ``"angles"``,
        ``"splits"`` or nothing.
    :param normalisation: The mean and deviation applied to pixels in [0, 1].
    """

    description: str
    scenario: str
    sources: tuple[str, ...]
    variants: tuple[str, ...] = ("plain",)
    splits: int = 1
    interleaved: bool = False
    length: str | None = None
    classes: tuple[str, ...] | None = None
    channels: int = 3
    normalisation: tuple[float, float] = (0.5, 0.5)
    objective: str = "classification"


def turns(count: int) -> tuple[str, ...]:
    """Name ``count`` variants whose angles divide half a circle evenly."""
    return tuple(f"{TURNED}{180 * turn / count:g}" for turn in range(count))


def _split(title: str, source: str, count: int, word: str) -> Stream:
    description = f"{title}'s classes in order; {word} experiences by default"
    return Stream(description, "class", (source,), splits=count, length="splits")


def _family(name: str, titles: str, *sources: str) -> dict[str, Stream]:
    whole = Stream(f"{titles}: four tasks", "task", sources)
    split = f"{name} with each dataset cut into five tasks"
    r1 = replace(whole, description=f"{split}, dataset by dataset", splits=5)
    return {
        name: whole,
        f"{name}-c": replace(whole, description=f"the same as {name}"),
        f"{name}-r1": r1,
        f"{name}-r2": replace(
            r1, description=f"{split}, interleaved", interleaved=True
        ),
    }


_MNIST = Stream("", "domain", ("mnist",), channels=1)
_FASHION = replace(_MNIST, sources=("fashion_mnist",))
_CUSTOMARY = (0.1307, 0.3081)  # As in Avalanche's own MNIST benchmarks.

STREAMS: dict[str, Stream] = {
    "digits": Stream(
        "scikit-learn's digits as three unlike tasks: value, orientation, parity",
        "task",
        ("digits", "digits_orientation", "digits_parity"),
    ),
    "digits-domains": Stream(
        "scikit-learn's digits in three looks: plain, turned, coloured",
        "domain",
        ("digits", "digits_turned", "digits_coloured"),
    ),
    "digits-regression": Stream(
        "numbers from scikit-learn's digits: value, two shades of grey, pen colour",
        "task",
        ("digits_value", "digits_shades", "digits_pen"),
        objective="regression",
    ),
    "digits-multilabel": Stream(
        "tags of scikit-learn's digits: traits of the value, lines, primary colours",
        "task",
        ("digits_traits", "digits_lines", "digits_primaries"),
        objective="multilabel",
    ),
    "digits-segmentation": Stream(
        "masks of scikit-learn's digits: plain, crossed by a line, coloured",
        "task",
        ("digits_ink", "digits_crossed", "digits_coloured_ink"),
        objective="segmentation",
    ),
    **_family(
        "mfkt",
        "MNIST, Fashion-MNIST, KMNIST, Tiny ImageNet",
        *("mnist", "fashion_mnist", "kmnist", "tiny_imagenet"),
    ),
    **_family(
        "qscf",
        "QMNIST, SVHN, CIFAR-10, Food-101",
        *("qmnist", "svhn", "cifar10", "food101"),
    ),
    **_family(
        "mucf",
        "MNIST, USPS, CIFAR-10, Food-101",
        *("mnist", "usps", "cifar10", "food101"),
    ),
    "mnist-strong": replace(
        _MNIST,
        description="MNIST, then permuted, then inverted",
        variants=("plain", "permuted", "inverted"),
    ),
    "mnist-mild": replace(
        _MNIST,
        description="MNIST, then permuted, then rotated by 0 to 45 degrees",
        variants=("plain", "permuted", "rotated"),
    ),
    "fashion-strong": replace(
        _FASHION,
        description="Fashion-MNIST, then permuted, then inverted",
        variants=("plain", "permuted", "inverted"),
    ),
    "fashion-five": replace(
        _FASHION,
        description="fashion-strong, then turned on its side, then permuted anew",
        variants=("plain", "permuted", "inverted", f"{TURNED}90", "permuted"),
    ),
    "domainnet": Stream(
        "DomainNet's first ten classes as sketches, quick drawings and clip art",
        "domain",
        ("domainnet_sketch", "domainnet_quickdraw", "domainnet_clipart"),
        classes=(
            *("aircraft_carrier", "airplane", "alarm_clock", "ambulance", "angel"),
            *("animal_migration", "ant", "anvil", "apple", "arm"),
        ),
    ),
    "pacs": Stream(
        "PACS as photos, paintings, cartoons and sketches",
        "domain",
        ("pacs_photo", "pacs_art_painting", "pacs_cartoon", "pacs_sketch"),
    ),
    "permuted-mnist": replace(
        _MNIST,
        description="MNIST under a new pixel permutation each time; ten by default",
        scenario="task",
        variants=("permuted",) * 10,
        length="variants",
        normalisation=_CUSTOMARY,
    ),
    "split-mnist": replace(
        _MNIST,
        description="MNIST's digits shared out in order; five experiences by default",
        scenario="class",
        splits=5,
        length="splits",
        normalisation=_CUSTOMARY,
    ),
    "rotated-mnist": replace(
        _MNIST,
        description="MNIST turned by a fixed angle in each experience; four by default",
        variants=turns(4),
        length="angles",
        normalisation=_CUSTOMARY,
    ),
    "split-cifar10": _split("CIFAR-10", "cifar10", 5, "five"),
    "split-cifar100": _split("CIFAR-100", "cifar100", 10, "ten"),
    "split-tiny-imagenet": _split("Tiny ImageNet", "tiny_imagenet", 10, "ten"),
}
