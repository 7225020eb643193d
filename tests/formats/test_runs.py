"""Runs that a release saved on a pretrained base, or in mid-task, keep working."""

import json
from pathlib import Path

import pytest
import torch

from avalanche_isolation import IsolatedModel
from tests import helpers as h
from tests.formats import runs

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
versions = pytest.mark.parametrize(
    "folder", sorted(HERE.glob("v[0-9]/more")), ids=lambda folder: folder.parent.name
)
pretrained = pytest.mark.parametrize(("method", "base"), runs.PRETRAINED)


def check(found, folder, name):
    expected = json.loads((folder / "answers.json").read_text())[name]
    for key, values in found.items():
        pair = torch.tensor(values), torch.tensor(expected[key])
        torch.testing.assert_close(*pair, rtol=1e-3, atol=2e-3)


@versions
@pretrained
def test_the_model_of_a_run_loads_and_answers_the_same(folder, method, base):
    pytest.importorskip("transformers")
    name = f"{method}-{base}"
    model = IsolatedModel.load(folder / f"{name}.safetensors", runs.network(base))
    check(runs.answers(model, runs.probe(base)), folder, name)


@versions
@pretrained
def test_a_run_on_a_pretrained_base_goes_on(folder, method, base, tmp_path):
    pytest.importorskip("transformers")
    name, x = f"{method}-{base}", runs.probe(base)
    strategy = runs.strategy(method, base)
    strategy.restore(folder / f"{name}.safetensors")
    check(runs.answers(strategy.model, x), folder, name)

    stream = runs.benchmark(base, tmp_path).train_stream
    strategy.train(stream[strategy.clock.train_exp_counter :])
    assert strategy.model.subnetworks == {0: 0, 1: 1, 2: 2}
    after = runs.answers(strategy.model, x, labels=(0, 1, 2))
    check({key: after[key] for key in ("task 0", "task 1")}, folder, name)

    strategy.save(tmp_path / "again")
    again = IsolatedModel.load(tmp_path / "again", runs.network(base))
    assert runs.answers(again, x, labels=(0, 1, 2)) == after


@versions
@pytest.mark.parametrize("method", runs.ONLINE)
def test_a_run_with_an_open_task_answers_the_same_and_goes_on(folder, method):
    strategy = runs.online_strategy(method)
    strategy.restore(folder / f"{method}-open.safetensors")
    check(runs.online_answers(strategy.model), folder, f"{method}-open")
    assert len(strategy.boundaries) == len(strategy.model.subnetworks) == 1

    strategy.train(runs.online_batches()[runs.SAVED_AFTER :])
    strategy.finish()
    assert len(strategy.model.subnetworks) == 3
    assert 640 < strategy.boundaries[1] <= 800  # It still counts the earlier samples.
    for x, y in runs.online_tasks():
        assert (strategy.model.eval()(x).argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize("file", sorted(HERE.glob("v[0-9]/more/small-router.*")))
def test_a_run_with_the_small_router_answers_the_same_and_goes_on(file):
    strategy = h.make(h.quick, h.mlp(width=8))
    strategy.restore(file)
    check(runs.small_router_answers(strategy.model), file.parent, "small-router")
    strategy.train(h.toy().train_stream[2])
    assert strategy.model.usage().router_bytes < 3 * 20_000
