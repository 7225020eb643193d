"""The default router is small where a stream does not need the large one."""

import numpy as np
import pytest
import torch

from avalanche_isolation import IsolatedModel, Learner
from avalanche_isolation.routing import ClassStatistics
from avalanche_isolation.subnets.io import files
from avalanche_isolation.training import SupSup
from tests import helpers as h

pytestmark = pytest.mark.filterwarnings("ignore:.*(chance|look like)")

QUICK = {"train_epochs": 1, "train_mb_size": 64}
SMALL, LARGE = 20_000, 80_000  # Bounds on the bytes of a route.


def stream(looks=(0, 1), labels=None, count=256):
    """Tasks of two classes. Equal ``looks`` have the same kind of images."""
    train = [h.draw(look, (0, 1), count, seed=i) for i, look in enumerate(looks)]
    test = [h.draw(look, (0, 1), 24, seed=-1) for look in looks]
    return h.benchmark_of(train, test, labels or range(len(looks)))


def route_bytes(model):
    return model.usage().router_bytes / len(model.subnetworks)


def test_labelled_tasks_that_look_unlike_get_the_small_router(tmp_path):
    benchmark = stream((0, 1, 2))
    model = h.trained(benchmark, h.mlp(), **QUICK).model
    assert route_bytes(model) < SMALL
    x = torch.cat([h.tensors(experience)[0] for experience in benchmark.test_stream])
    ids = torch.arange(3).repeat_interleave(24)
    assert torch.equal(model.route(x), ids)
    assert model.familiarity(x).median() > 0 > model.familiarity(9 * x.flip(1)).max()
    torch.testing.assert_close(model.export()(x), model(x, ids))
    model.save(tmp_path / "model")
    loaded = IsolatedModel.load(tmp_path / "model", h.mlp())
    assert torch.equal(loaded.route_scores(x), model.route_scores(x))


@pytest.mark.parametrize(
    "options", [{"labels": [0, 0]}, {"looks": (0, 0, 1)}, {"count": 128}], ids=str
)
def test_other_streams_get_exactly_the_large_router(options):
    benchmark = stream(**options)
    x = h.tensors(benchmark.test_stream[0])[0]
    default, large = (
        h.trained(benchmark, h.mlp(), router=router, **QUICK).model
        for router in (True, ClassStatistics(shrink=False))
    )
    assert route_bytes(default) == route_bytes(large) > LARGE
    assert torch.equal(default.route_scores(x), large.route_scores(x))


@pytest.mark.parametrize(
    "options",
    [
        {"router": ClassStatistics(shrink=False)},
        {"router": ClassStatistics(axes=8)},
        {"method": SupSup},
    ],
    ids=["shrink", "axes", "base"],
)
def test_a_chosen_size_and_a_frozen_base_keep_the_large_router(options):
    assert route_bytes(h.trained(stream(), h.mlp(), **QUICK, **options).model) > LARGE


def test_the_choice_survives_a_restart_and_a_failed_experience(tmp_path):
    benchmark = stream()
    first = h.make(h.quick, h.mlp(), **QUICK)
    first.train(benchmark.train_stream[0])
    first.save(tmp_path / "run")
    second = h.make(h.quick, h.mlp(), plugins=[h.Interrupt(1)], **QUICK)
    second.restore(tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        second.train(benchmark.train_stream[1])
    assert route_bytes(second.model) == route_bytes(first.model) > LARGE
    second.train(benchmark.train_stream[1])
    assert route_bytes(second.model) < SMALL


def test_a_model_folder_keeps_the_large_router(tmp_path):
    learner, random = (
        Learner(tmp_path / "model", device="cpu"),
        np.random.default_rng(0),
    )
    for name, low in ("dark", 0), ("light", 150):
        x = random.integers(low, low + 100, (400, 8, 8, 3), "u1")
        np.savez(tmp_path / name, x_train=x, y_train=np.arange(400) % 2)
    sources = sorted(tmp_path.glob("*.npz"))
    learner.learn(*sources, backbone="mlp", image_size=8, epochs=1)
    (file,) = (tmp_path / "model").glob("network-*")
    subnetworks = files.read(file)["model"]["subnetworks"].values()
    assert [bool(own["route"]["kind"]["size"]) for own in subnetworks] == [True, True]
