"""What was written, and programmed, against a release keeps working."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load, load_file, save

from avalanche_isolation import IsolatedModel
from avalanche_isolation.cli.app import app
from tests import helpers as h
from tests.formats import samples

HERE = Path(__file__).parent
ANSWERS = {
    folder.name: json.loads((folder / "answers.json").read_text())
    for folder in sorted(HERE.glob("v[0-9]"))
}


def check_answers(model, expected, pooled=False):
    """With `pooled`, a later task has joined the covariance behind the route scores."""
    for key, values in samples.answers(model).items():
        if pooled and key == "route scores":
            continue
        found, stored = torch.tensor(values), torch.tensor(expected[key])
        torch.testing.assert_close(found, stored, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("version", "name"), [(v, name) for v, names in ANSWERS.items() for name in names]
)
def test_a_stored_run_answers_the_same_and_goes_on(version, name, tmp_path):
    strategy, benchmark = samples.strategy(name), samples.benchmark()
    strategy.restore(HERE / version / f"{name}.safetensors")
    check_answers(strategy.model, ANSWERS[version][name])
    strategy.train(benchmark.train_stream[strategy.clock.train_exp_counter :])
    if name not in ("AdaptCL", "PackNetStar"):  # Their frozen norms suit task 0 alone.
        assert h.accuracy(strategy.model.eval(), benchmark, 2) > 0.6
    if name not in ("AdaptCL", "PackNetStar", "FineTuning", "FairLwF", "FairEWC"):
        check_answers(strategy.model, ANSWERS[version][name], pooled=version != "v1")
    strategy.save(tmp_path / "again")
    again = samples.strategy(name)
    again.restore(tmp_path / "again")
    assert h.same_logits(again.model.eval(), strategy.model.eval(), benchmark)
    assert getattr(again, "records", []) == getattr(strategy, "records", [])


@pytest.mark.parametrize("version", ANSWERS)
def test_a_stored_model_and_state_dict_answer_the_same_and_go_on(version):
    loaded = IsolatedModel.load(HERE / version / "model.safetensors", samples.network())
    filled = IsolatedModel(samples.network())
    filled.load_state_dict(load_file(HERE / version / "state_dict.safetensors"))
    for model in loaded, filled:
        check_answers(model, ANSWERS[version]["GrowBrain"])
        h.make(h.quick, model).train(samples.benchmark().train_stream[2])
        assert model.subnetworks == {0: 0, 1: 1, 2: 2}
        check_answers(model, ANSWERS[version]["GrowBrain"], pooled=version != "v1")


@pytest.mark.parametrize("name", ["GRAPAPlus", "GrowBrain", "Graft", "LoRA"])
def test_safetensors_takes_a_state_dict_whose_tensors_are_cloned(name):
    strategy = samples.strategy(name)
    strategy.train(samples.benchmark().train_stream[:2])
    state = {k: v.clone() for k, v in strategy.model.state_dict().items()}
    filled = IsolatedModel(samples.network())
    filled.load_state_dict(load(save(state)))
    assert samples.answers(filled) == samples.answers(strategy.model)


def pinned(file):
    """Each line's first word, and its others."""
    rows = map(str.split, (HERE / file).read_text().splitlines())
    return {name: rest for name, *rest in rows}


def test_every_released_name_and_argument_is_there():
    """A line is ``MODULE.NAME`` or ``MODULE.CLASS:MEMBER``, and then its arguments."""
    missing = []
    for name, arguments in pinned("released-names.txt").items():
        try:
            found = pkgutil.resolve_name(
                f"avalanche_isolation.{name}".replace(":", ".")
            )
        except (AttributeError, ImportError):
            missing.append(name)
            continue
        present = inspect.signature(found).parameters if arguments else {}
        missing += [f"{name}({each}=)" for each in arguments if each not in present]
    assert missing == []


def test_every_released_command_and_flag_is_there():
    commands = typer.main.get_command(app).commands
    for name, flags in pinned("released-commands.txt").items():
        present = {f for p in commands[name].params for f in p.opts + p.secondary_opts}
        assert set(flags) - present == set(), name
