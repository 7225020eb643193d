"""A logistic regression that is fitted to class statistics, without the samples.

Each class stands for a normal distribution with its mean and its covariance. The
expected cross-entropy of such a class has an upper bound in closed form (Wang et al.,
"Implicit Semantic Data Augmentation", 2019), and the head minimises that. Every class
has one term in it, so classes weigh alike.

The fit takes features of length 1. A network's own linear layer gets them at about one
length, so the same head serves there, divided by that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_isolation.routing.moments import SHARED, Moments

# A class keeps axes of its own in about so many bytes, and from 4 to 12 of them.
_OWN_BYTES, _OWN_RANKS, _SHARED_RANK = 4608, (4, 12), 256
#: The factors among which calibration chooses, for the outputs of a fitted head.
SCALES = 2 ** torch.arange(-3, 10.01, 0.125)

# These were chosen on validation data of intents, topics, sentiment and photos,
# from 1 to 600 samples a class.
_WIDENING = 2.0  # Of every covariance, which asks for a margin.
_PRIOR_VARIANCE = 4.0  # Of the weights, for each sample that a class has.
_SHRINKAGE = 30.0  # Noise in all directions, for the means' error over their spread.
_MOST_SHRINKAGE = 10.0
_NARROW = 384  # The covariance of fewer features is better known, and gets less of it.
_COMMON = 0.6  # The length of the centre in the fit, where the spread is 1.
_HEAD_START = 0.75  # The part of its mean's error that a rare class is given back.
_ITERATIONS = 60  # Twice as many gain nothing.
# The fit's cost grows with the square of the classes. Past this, the head is the means.
_MOST_CLASSES = 2000
_LOGIT_ROUNDING = 0.02  # The most by which half precision may move a logit.
_FOLDS, _ENOUGH_TESTED = 5, 300  # Later folds run only until so many were tested.
# Before any evidence: the scale that served intents and photos, and how many samples'
# evidence it takes to leave that by a factor of e.
_USUAL_SCALE, _PRIOR_WEIGHT = 16.0, 0.5


def compacted(moments: Moments) -> Moments:
    """The moments in a size that depends on the classes, and not on their samples."""
    least, most = _OWN_RANKS
    rank = min(max(_OWN_BYTES // len(moments.rest), least), most)
    return moments.compact(rank, _SHARED_RANK)


def fit_weights(moments: Moments) -> Tensor:
    """A row for each class of compact moments: its weights, and last its bias.

    The outputs are of about 1, until :func:`best_scale` makes them logits.
    """
    counts, centre = moments.counts.float(), moments.means.mean(0)
    direction, classes = F.normalize(centre, dim=0), len(counts)

    between = (moments.means - centre).square().sum() / max(classes - 1, 1)
    within = moments.scatter.sum() / moments.count
    unit = (within + between * (classes - 1) / classes).sqrt().clamp(min=1e-6)
    damping = 1 - (_COMMON * unit / centre.norm()).clamp(max=1)

    def damped(rows: Tensor) -> Tensor:
        """With less of what all classes have in common, which would stall the fit."""
        return rows - damping * (rows @ direction)[..., None] * direction

    apart = moments.means - centre
    weight = F.pad(F.normalize(damped(apart)), (0, 1))
    if 1 < classes <= _MOST_CLASSES and between > 0:
        typical = counts.log().mean().exp()
        noise = (_SHRINKAGE * within / between / typical).clamp(max=_MOST_SHRINKAGE)
        noise = noise * min(len(centre) / _NARROW, 1)
        shared = moments.rows[moments.owners == SHARED] / moments.count**0.5
        weight = _minimised(
            F.pad(damped(moments.means) / unit, (0, 1), value=1),
            F.pad(damped(_own_axes(moments)) / unit, (0, 1)),
            F.pad(damped(shared) / unit, (0, 1)),
            F.pad(moments.rest / moments.count / unit**2 + noise / len(centre), (0, 1)),
            1 / (2 * _PRIOR_VARIANCE * typical**2),
        )
    weight = weight - weight.mean(0)
    weight, bias = damped(weight[:, :-1]), weight[:, -1] * unit
    # A head also fits the error of a rare class's mean, which new samples lack.
    gain = (weight * apart).sum() / apart.square().sum().clamp(min=1e-12)
    errors = moments.scatter.sum() / max(moments.count - classes, 1) / counts
    bias = bias + _HEAD_START * gain * (errors - errors.mean())
    size = weight.square().sum(1).mean().sqrt().clamp(min=1e-12) * unit
    return torch.column_stack([weight, bias]) / size


def outputs_of(features: Tensor, weights: Tensor) -> Tensor:
    """What a head of :func:`fit_weights` gives."""
    return F.linear(features, weights[:, :-1], weights[:, -1])


def in_layer(
    weights: Tensor, centre: Tensor, length: float, biased: bool
) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a linear layer whose inputs have about this length.

    :param centre: The mean of the features. Without a bias, a weight on it stands in.
    """
    weight, bias = weights[:, :-1], weights[:, -1]
    if not biased:
        weight = weight + bias[:, None] * centre / centre.square().sum().clamp(min=1e-6)
    exact = weight / max(length, 1e-12)
    rounded = exact.half().float()  # It is then stored in half the bytes.
    near = ((rounded - exact).norm(dim=1) * length).max() < _LOGIT_ROUNDING
    return rounded if near else exact, bias * biased


def _own_axes(moments: Moments) -> Tensor:
    """Each class's axes of its covariance, padded with zeros to one number."""
    sizes = zip(moments.classes, moments.counts, strict=True)
    axes = [moments.rows[moments.owners == label] / n.sqrt() for label, n in sizes]
    return torch.nn.utils.rnn.pad_sequence(axes, batch_first=True)


@torch.inference_mode(False)
@torch.enable_grad()
def _minimised(
    means: Tensor, own: Tensor, shared: Tensor, diagonal: Tensor, penalty: Tensor
) -> Tensor:
    """The weights with the lowest bound.

    A class's covariance has its ``own`` axes, the ``shared`` ones and a diagonal.
    """
    weight, places = (
        torch.zeros_like(means, requires_grad=True),
        torch.arange(len(means)),
    )
    optimizer = torch.optim.LBFGS(
        [weight], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        along = own @ weight.T  # Classes by axes by outputs.
        variances = (along - along[places, :, places][..., None]).square().sum(1)
        common = torch.cat([weight @ shared.T, weight * diagonal.sqrt()], 1)
        products = common @ common.T
        variances = (
            variances + products.diag()[:, None] + products.diag() - 2 * products
        )
        logits = means @ weight.T + _WIDENING * variances / 2
        value = F.cross_entropy(logits, places, reduction="sum")
        (value := value + penalty * weight.square().sum()).backward()
        return value.detach()

    optimizer.step(loss)
    return weight.detach()


def folds(classes: Tensor, eligible: Tensor, every: bool = False) -> Iterator[Tensor]:
    """Boolean masks of samples to leave out. Each has a fifth of each class's.

    :param eligible: The samples that may be left out.
    :param every: Go on until all of those were, however many they are.
    """
    rows = eligible.nonzero()[:, 0]
    rows, tested = rows[classes[rows].argsort(stable=True)], 0
    for fold in range(min(_FOLDS, len(rows))):
        held = torch.zeros_like(eligible)
        held[rows[fold::_FOLDS]] = True
        yield held
        if (tested := tested + int(held.sum())) >= _ENOUGH_TESTED and not every:
            return


def cross_validated(
    features: Tensor,
    classes: Tensor,
    held_out: Iterator[Tensor],
    moments_of: Callable[[Tensor], Moments],
    ids: Tensor,
) -> tuple[Tensor, Tensor]:
    """Answer samples with heads that have not seen them.

    :param moments_of: Gives compact moments that include a selection of the samples.
    :param ids: The classes of the outputs.
    :return: The samples whose class such a head still knew, and their outputs.
    """
    rows, outputs = [classes[:0]], [features.new_zeros(0, len(ids))]
    for held in held_out:
        moments = moments_of(~held)
        own = (held & torch.isin(classes, moments.classes)).nonzero()[:, 0]
        if len(own) and len(moments.classes) > 1:
            output = features.new_full((len(own), len(ids)), -torch.inf)
            columns = torch.searchsorted(ids, moments.classes)
            output[:, columns] = outputs_of(features[own], fit_weights(moments))
            rows.append(own)
            outputs.append(output)
    return torch.cat(rows), torch.cat(outputs)


def scale_losses(outputs: Tensor, places: Tensor) -> Tensor:
    """The summed cross-entropy of some outputs at each of :data:`SCALES`."""
    losses = [F.cross_entropy(outputs * s, places, reduction="sum") for s in SCALES]
    return torch.stack(losses)


def best_scale(losses: Tensor) -> float:
    """The factor that makes outputs calibrated logits, given :func:`scale_losses`."""
    prior = _PRIOR_WEIGHT * (SCALES / _USUAL_SCALE).log().square()
    return float(SCALES[(losses + prior).argmin()])
