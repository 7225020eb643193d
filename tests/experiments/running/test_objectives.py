"""Studies of regression, multi-label classification and segmentation."""

import numpy as np
import pytest
import torch

from avalanche_isolation.cli.request import requested_protocol
from avalanche_isolation.experiments import load_runs, summarise
from avalanche_isolation.experiments.reporting import figures
from avalanche_isolation.subnets.objectives import Regression
from tests.experiments.helpers import command, rows, run

TINY = "epochs = 1\ntrain_limit = 32\ntest_limit = 16\nimage_size = 8\n"


@pytest.mark.parametrize(
    ("objective", "model", "metric"),
    [
        ("regression", "mlp", "R²"),
        ("multilabel", "mlp", "F1"),
        pytest.param("segmentation", "unet", "mIoU", marks=pytest.mark.slow),
    ],
)
def test_a_study_names_its_metric(objective, model, metric, tmp_path):
    text = f"""
        streams = ["digits-{objective}"]
        models = [{{name = "{model}", width = 2}}]
        methods = ["naive"]
    """
    done = run(tmp_path, TINY + text)
    assert done.status == 0, done.err
    assert f"{metric} (%)" in done.out and "ACC" not in done.out
    assert rows(tmp_path / "out" / "results.csv")[0]["metric"] == metric
    drawn = figures.comparison_figures(summarise(load_runs(tmp_path / "out")), [])
    assert next(drawn).figure.get_supylabel() == f"{metric} (%)"


def test_a_users_source_is_scored_by_its_objective(tmp_path):
    grey = np.linspace(0, 1, 80)
    np.savez(tmp_path / "a.npz", x_train=grey[:, None, None], y_train=grey - 0.5)
    flags = ["--objective", "regression", "--model", "mlp", "--methods", "independent"]
    flags += ["--image-size", 1, "--batch-size", 16, "--jobs", 1, "--no-report"]
    done = command(
        "run", "--source", tmp_path / "a.npz", *flags, "--out", tmp_path / "o"
    )
    assert done.status == 0, done.err
    assert load_runs(tmp_path / "o")[0].result.acc > 90


def test_a_score_is_that_of_all_batches_together():
    meter = Regression().meter()
    for said, true in ([0.0, 1.0], [0.0, 0.0]), ([2.0, 2.0], [2.0, 2.0]):
        meter.update(torch.tensor(said)[:, None], torch.tensor(true)[:, None])
    assert meter.finite and meter.compute() == 0.75
    meter.update(torch.tensor([[torch.nan]]), torch.tensor([[1.0]]))
    assert not meter.finite


@pytest.mark.parametrize(
    ("stream", "model", "method", "message"),
    [
        ("digits-regression", "mlp", "lwf", "use FairEWC"),
        ("digits-multilabel", "mlp", "avalanche.training:Replay", "cannot train for"),
        ("digits-segmentation", "mlp", "naive", "choose unet"),
        ("digits", "unet", "naive", "does not suit classification"),
    ],
)
def test_what_cannot_serve_an_objective_is_refused(
    stream, model, method, message, tmp_path
):
    text = f'streams = ["{stream}"]\nmodels = ["{model}"]\nmethods = ["{method}"]'
    done = run(tmp_path, TINY + text)
    assert done.status == 2 and message in done.err, done.err


def test_the_commands_defaults_suit_the_objective():
    protocol = requested_protocol("digits-segmentation", None, {}, {}, {})
    assert [model.name for model in protocol.models] == ["unet"]
    assert "lwf" not in [method.name for method in protocol.methods]
