"""Statistics that add up, and the classifier that follows from them."""

import pytest
import torch
from torch.nn import functional as F
from torchmetrics.functional.classification import binary_calibration_error

from avalanche_isolation.engine.growth import Features, Growth
from avalanche_isolation.reuse import class_head
from avalanche_isolation.routing.cosines import Cosines, fit_cosines
from avalanche_isolation.routing.moments import Moments

WIDTH = 48


def samples(counts, noise=1.6, seed=1):
    """Unit vectors around a centre for each class, with ``counts`` of each."""
    fixed = torch.Generator().manual_seed(seed)
    centres = torch.randn(len(counts), WIDTH, generator=fixed) + 1
    y = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    y = y[torch.randperm(len(y))]
    return F.normalize(centres[y] + noise * torch.randn(len(y), WIDTH)), y


def learned(x, y, steps=None):
    growth = Growth.empty(features := Features(x, torch.ones(len(x)), None))
    for rows in steps or [torch.arange(len(y))]:
        stored = growth.added(features.rows(rows), y[rows])[0].stored()
        growth = Growth.from_stored(stored)
    return growth


def probabilities(growth, x):
    scale = class_head.best_scale(growth.losses)
    return (
        class_head.outputs_of(x, class_head.fit_weights(growth.head)) * scale
    ).softmax(1)


def scatter(moments):
    return (
        moments.rows.T @ (moments.rows * moments.signs[:, None]) + moments.rest.diag()
    )


def check_equal(one, other):
    assert torch.equal(one.classes, other.classes)
    assert torch.equal(one.counts, other.counts)
    torch.testing.assert_close(one.means, other.means, atol=1e-5, rtol=0)
    torch.testing.assert_close(scatter(one), scatter(other), atol=1e-3, rtol=0)


def test_moments_add_subtract_and_join_as_their_samples_do():
    x, y = samples([30, 1, 70])
    whole, first, rest = (
        Moments.of(x[s], y[s]) for s in (y >= 0, slice(40), slice(40, None))
    )
    residuals = x - whole.means[y]
    torch.testing.assert_close(
        scatter(whole), residuals.T @ residuals, atol=1e-4, rtol=0
    )
    check_equal(first.compact(4, WIDTH) + rest, whole)
    check_equal(whole.compact(4, WIDTH) - rest, first)
    check_equal(
        whole - Moments.of(x[y == 2], y[y == 2]), Moments.of(x[y < 2], y[y < 2])
    )
    check_equal(whole.renumbered({0: 1, 1: 0, 2: 1}), Moments.of(x, (y != 1).long()))
    assert (whole - whole).count == 0


def test_a_removed_class_leaves_none_of_its_own_axes():
    x, y = samples([5, 5, 5])
    left = Moments.of(x, y).compact(12, WIDTH).renumbered({0: 0, 1: 1})
    check_equal(left, Moments.of(x[y < 2], y[y < 2]))


@pytest.mark.parametrize("by", ["class", "rows"])
@pytest.mark.slow
def test_twenty_steps_equal_one_in_answers_calibration_and_unknown_rate(by):
    (x, y), (new, truth) = samples([20] * 20), samples([200] * 20)
    order = y.argsort() if by == "class" else torch.arange(len(y))
    once, stepwise = learned(x, y), learned(x, y, order.chunk(20))
    sure, said = probabilities(stepwise, new).max(1)
    assert (said == probabilities(once, new).argmax(1)).float().mean() > 0.98
    assert 0.7 < (said == truth).float().mean() < 0.98
    assert binary_calibration_error(sure, (said == truth).long()) < 0.05
    familiar = Cosines(stepwise.head.means, fit_cosines(stepwise.head, stepwise.usual))
    assert 0.015 < (familiar(new) < 0).float().mean() < 0.06
    assert (familiar(new, 0.2) < 0).float().mean() == pytest.approx(0.2, abs=0.06)
    assert (familiar(F.normalize(torch.randn(500, WIDTH))) < 0).float().mean() > 0.9


@pytest.mark.parametrize(("classes", "noise"), [(2, 3.5), (400, 1.2)])
@pytest.mark.slow
def test_probabilities_are_calibrated_for_any_number_of_classes(classes, noise):
    growth = learned(*samples([max(5, 400 // classes)] * classes, noise))
    new, truth = samples([4000 // classes] * classes, noise)
    sure, said = probabilities(growth, new).max(1)
    assert 0.6 < (said == truth).float().mean() < 0.97
    assert binary_calibration_error(sure, (said == truth).long()) < 0.05


def test_rare_classes_hold_beside_large_ones(monkeypatch):
    new, truth = samples([300] * 8, 2.5)
    balanced, uneven = (learned(*samples([10] * 4 + [n] * 4, 2.5)) for n in (10, 1000))

    def recall(growth):
        said = probabilities(growth, new).argmax(1)
        return float((said == truth)[truth < 4].float().mean())

    assert (ours := recall(uneven)) > recall(balanced) - 0.05
    monkeypatch.setattr(class_head, "_HEAD_START", 0)
    assert recall(uneven) < ours - 0.03


def test_a_class_of_everything_else_takes_what_is_like_no_other():
    def drawn(count):
        x, y = samples([count] * 5, noise=0.9)
        return torch.where(y[:, None] == 0, F.normalize(torch.randn_like(x)), x), y

    new, truth = drawn(400)
    said = probabilities(learned(*drawn(12)), new).argmax(1)
    assert (said == truth)[truth == 0].float().mean() > 0.9


def test_each_class_keeps_its_own_spread():
    """Two pairs of long classes lie crosswise, so their pooled spread is round."""
    y = torch.arange(2000) % 4
    x, along = 0.05 * torch.randn(2000, WIDTH), torch.randn(2000)
    x[:, 0] += along + y % 2
    x[:, 1] += torch.where(y < 2, along, -along)
    x[torch.arange(2000), 2 + y // 2] += 8
    x = F.normalize(x)

    def accuracy(own_rank):
        weights = class_head.fit_weights(Moments.of(x, y).compact(own_rank, WIDTH))
        return float((class_head.outputs_of(x, weights).argmax(1) == y).float().mean())

    assert accuracy(4) > 0.95
    assert accuracy(0) < 0.8


def test_the_test_of_new_samples_is_honest_on_random_labels():
    x, y = F.normalize(torch.randn(200, WIDTH) + 1), torch.arange(200) % 10
    right, count = map(sum, zip(*learned(x, y).tested.values(), strict=True))
    assert count == 200
    assert right < 35
