import io
from types import SimpleNamespace

import matplotlib as mpl
import numpy as np
import pytest
import torch

from avalanche_isolation.evaluation import plots
from avalanche_isolation.subnets import Probe, TaskRecord, Vote

MATRIX = [[90, None], [70, 80]]


def test_curves_skip_what_was_not_measured():
    figure = plots.plot_accuracy_curves({"a": MATRIX}, ["first", "second"])
    first, second = (axes.lines[0].get_xydata().tolist() for axes in figure.axes)
    assert (first, second) == ([[1, 90], [2, 70]], [[2, 80]])


def test_many_methods_get_a_panel_each():
    figure = plots.plot_accuracy_curves(dict.fromkeys("abcdefg", MATRIX))
    assert [axes.get_title() for axes in figure.axes] == list("abcdefg")


def test_matrices_print_their_numbers():
    (axes,) = plots.plot_accuracy_matrices({"a": MATRIX}).axes
    assert [text.get_text() for text in axes.texts] == ["90.0", "70.0", "80.0"]


def test_routing_is_in_percent_of_each_experience():
    (axes,) = plots.plot_routing([[3, 1], [0, 50]]).axes
    assert axes.images[0].get_array().tolist() == [[75, 25], [0, 100]]


def test_capacity_stacks_the_tasks():
    tasks = [
        SimpleNamespace(subnetwork=0, owned_by_layer={"a": 5, "b": 3}),
        SimpleNamespace(subnetwork=1, owned_by_layer={"a": 1, "b": 15}),
    ]
    usage = SimpleNamespace(layer_sizes={"a": 10, "b": 30}, tasks=tasks)
    bars = plots.plot_capacity(usage).axes[0].containers[-1]
    assert [(b.get_x(), b.get_width()) for b in bars] == [(50, 10), (10, 50), (20, 40)]


def test_records_give_probes_votes_and_keep_ratios():
    votes = [Vote(0, "a", (0.2, 0.4), True), Vote(0, "b", (-0.1,), False)]
    records = [
        TaskRecord(0, 0, 0.5, probes=[Probe(0.5, 0.9, 0.3)], keep_ratios=[{"a": 0.5}]),
        TaskRecord(1, 1, votes=votes, keep_ratios=[{"a": 1}, {"a": 0.75}]),
    ]
    accuracy, reward, _ = plots.plot_probes(records).axes
    assert accuracy.collections[0].get_offsets().tolist() == [[0.5, 90]]
    assert reward.collections[0].get_offsets().tolist() == [[0.5, 0.3]]
    axes = plots.plot_votes(records).axes[0]
    assert axes.images[0].get_array()[:, 0].tolist() == pytest.approx([0.3, -0.1])
    assert axes.collections[0].get_offsets().tolist() == [[0, 0]]
    lines = plots.plot_keep_ratios(records).axes[0].lines
    assert lines[1].get_xydata().tolist() == [[2, 100], [3, 75]]


def test_the_keep_ratios_of_many_layers_are_a_heat_map():
    ratios = [dict.fromkeys("abcdefghi", share) for share in (1, 0.25)]
    axes = plots.plot_keep_ratios([TaskRecord(0, 0, keep_ratios=ratios)]).axes[0]
    assert axes.images[0].get_array().tolist() == [[100, 25]] * 9


def test_labels_of_equal_points_do_not_overlap():
    figure = plots.plot_accuracy_against_bytes(dict.fromkeys("abcdef", (1e5, [50])))
    heights = sorted(text.xyann[1] for text in figure.axes[0].texts)
    assert np.diff(heights).min() > 0.05


def test_a_wide_sweep_is_sorted_and_logarithmic():
    (axes,) = plots.plot_sweep("alpha", [100, 1], {"acc": [[1, 3], [4, 6]]}).axes
    assert axes.get_xscale() == "log"
    assert axes.lines[0].get_xydata().tolist() == [[1, 5], [100, 2]]


def test_names_are_not_read_as_mathematics_and_settings_stay():
    before, name = dict(mpl.rcParams), r"_$\nosuch$"
    for figure in (
        plots.plot_accuracy_curves({name: MATRIX}, [name, name]),
        plots.plot_accuracy_against_bytes({name: (1e3, [5]), "b": (2e3, [6, 7])}),
        plots.plot_differences({name: ([1, 2], (0, 3))}, name),
        plots.plot_ownership({name: np.array([[0, -1]])}, [name]),
        plots.plot_sweep(name, [name, "b"], {"acc": [[1], [2]]}),
    ):
        figure.savefig(io.BytesIO(), format="svg")  # Mathematics would raise here.
        texts = [text.get_text() for text in figure.findobj(mpl.text.Text)]
        assert any(name in text for text in texts)
    assert dict(mpl.rcParams) == before


class Elsewhere(torch.Tensor):
    """Refuses to become an array, as a tensor on a GPU does."""

    def numpy(self, *args, **kwargs):
        raise TypeError("copy the tensor to host memory first")

    __array__ = numpy

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_tensors_may_be_on_any_device():
    def there(values, **options):
        return torch.tensor(values, **options).as_subclass(Elsewhere)

    square = [[75, 25], [0, 100]]
    for figure in (
        plots.plot_ownership({"a": there(square)}, ["name"] * 101),
        plots.plot_routing(counts=there(square)),
        plots.plot_accuracy_matrices({"a": there(square, dtype=torch.bfloat16)}),
    ):
        assert figure.axes[0].images[0].get_array().tolist() == square
    for figure in (
        plots.plot_accuracy_curves({"a": there([[2.0]], requires_grad=True)}),
        plots.plot_sweep("a", there([1]), {"acc": [there([1.0, 3.0])]}),
        plots.plot_accuracy_against_bytes({"a": (there(1e3), there([1.0, 3.0]))}),
    ):
        assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 2]]
    figure = plots.plot_differences({"a": (there([1.0, 3.0]), there([0, 4]))}, "b")
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[2, 0]]


def test_a_frozen_base_is_not_drawn_as_free():
    tasks = [SimpleNamespace(subnetwork=0, owned_by_layer={"a": 0})]
    drawn = [
        plots.plot_capacity(SimpleNamespace(layer_sizes={"a": 10}, tasks=tasks)),
        plots.plot_ownership({"a": np.full((2, 3), -2)}, ["first"]),
        plots.plot_ownership({"a": np.full((2, 3), -2)}),
    ]
    for figure in drawn:
        assert [t.get_text() for t in figure.legends[0].texts] == ["frozen base"]
    image, patch = drawn[1].axes[0].images[0], drawn[1].legends[0].get_patches()[0]
    assert tuple(image.to_rgba(np.array(-2))) == patch.get_facecolor()


def test_each_task_has_a_panel_of_its_own_bytes():
    points = {"a": ([1000, 2000], [90, 80]), "b": ([5000, 7000], [95, 70])}
    second = plots.plot_tasks_against_bytes(points).axes[1]
    assert [line.get_xydata().tolist() for line in second.lines] == [
        [[2, 80]],
        [[7, 70]],
    ]
