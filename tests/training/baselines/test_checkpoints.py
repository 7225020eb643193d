"""A baseline's file outlasts an upgrade of this package, and of transformers."""

import json
from pathlib import Path

import pytest
import torch

from avalanche_isolation.subnets.io import files
from tests.training.baselines import pretrained

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")
SAMPLES = Path(__file__).with_name("samples") / "v2"
every_kind = pytest.mark.parametrize("name", pretrained.OPTIONS)


@every_kind
@pytest.mark.parametrize("base", ["dinov2", "sentences"])
def test_a_stored_run_answers_the_same_and_goes_on(name, base, tmp_path):
    def answers(strategy):
        return pretrained.answers(name, base, strategy.model)

    strategy, again = (pretrained.strategy(name, base) for _ in "ab")
    strategy.restore(SAMPLES / f"{name}-{base}.safetensors")
    expected = json.loads((SAMPLES / f"{base}.json").read_text())[name]
    before = answers(strategy)
    torch.testing.assert_close(before, torch.tensor(expected), rtol=1e-3, atol=2e-3)
    remembered = {key.split("/")[-1] for key in strategy._extra_state()}
    assert (
        name != "FairEWC"
        or remembered == dict(strategy.model.named_parameters()).keys()
    )

    strategy.train(pretrained.stream(name, base, tmp_path)[1])
    isolates = name in ("FairPackNet", "Independent")
    assert torch.equal(answers(strategy), before) == isolates
    groups = strategy.optimizer.param_groups
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    newest = strategy.model.networks[-1] if name == "Independent" else strategy.model
    assert trained >= set(map(id, newest.parameters()))

    strategy.save(tmp_path / "run")
    again.restore(tmp_path / "run")
    assert torch.equal(answers(again), answers(strategy))


@every_kind
def test_a_file_has_the_names_that_the_oldest_transformers_gave(name, tmp_path):
    path = SAMPLES / f"{name}-dinov2.safetensors"
    strategy = pretrained.strategy(name, "dinov2")
    strategy.restore(path)
    strategy.save(tmp_path / "run")
    oldest, saved = (files.read(each)["baseline"] for each in (path, tmp_path / "run"))
    assert saved["layout"] == oldest["layout"]
    for part in "state", "memory":
        assert saved[part].keys() == oldest[part].keys()


@every_kind
def test_a_new_run_on_text_keeps_the_backbones_own_pooling(name, tmp_path):
    strategy, again = (pretrained.strategy(name, "sentences") for _ in "ab")
    strategy.train(pretrained.stream(name, "sentences", tmp_path)[0])
    strategy.save(tmp_path / "run")
    model = again.model
    again.restore(tmp_path / "run")
    assert again.model is model
    both = (pretrained.answers(name, "sentences", s.model) for s in (strategy, again))
    assert torch.equal(*both)
