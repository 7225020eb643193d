"""Studies on pretrained models, and what they record of each task."""

import pytest
import torch
from torch import nn

from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.evaluation.size import task_bytes
from avalanche_isolation.experiments import load_runs
from avalanche_isolation.experiments.protocol.cells import Settings
from avalanche_isolation.training import LoRA
from tests.benchmarks import tiny_models
from tests.benchmarks.helpers import class_folders
from tests.experiments.helpers import cells, command, run

FAST = ("--epochs", 1, "--jobs", 1, "--no-report", "--device", "cpu")


@pytest.mark.slow
def test_text_tables_train_a_model_from_a_folder(tmp_path):
    tiny_models.bert(tmp_path / "base")
    for name, words in ("a", ["ant", "bee"]), ("b", ["cat", "and"]):
        tiny_models.table(tmp_path / "data" / "text" / f"{name}.csv", words)
    text = """
        epochs = 1
        models = ["base"]
        methods = ["independent"]
        [[streams]]
        name = "words"
        sources = ["text/a.csv", "text/b.csv"]
        scenario = "class"
        max_length = 3
    """
    for seed, count in (1, 1), (1, 1), (2, 2):  # Only other weights make a new cell.
        tiny_models.bert(tmp_path / "base", seed)
        done = run(tmp_path, text, "--data-root", tmp_path / "data")
        assert done.status == 0, done.err
        assert len(cells(tmp_path / "out")) == count
    result = load_runs(tmp_path / "out", "study")[0].result
    assert result.experiences == ["a", "b"] and None not in result.matrix[-1]


def test_flags_give_a_model_its_size_and_augmentation(tmp_path):
    base = tiny_models.vit(tmp_path / "base")
    source = ("--source", class_folders(tmp_path / "photos"), "--model", base)
    flags = ("--image-size", "8x12", "--augment", "flip", "--methods", "lora")
    done = command("run", *source, *flags, *FAST, "--out", tmp_path / "out")
    assert done.status == 0, done.err
    settings = load_runs(tmp_path / "out")[0].result.cell.settings
    assert settings == Settings(epochs=1, image_size=[8, 12], augment="flip")


def test_the_data_command_shows_what_a_model_gets(tmp_path):
    table, base = (
        tiny_models.table(tmp_path / "a.csv"),
        tiny_models.bert(tmp_path / "b"),
    )
    done = command("data", "--source", table, "--model", base)
    assert done.status == 0 and f"512 tokens from {base}" in done.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--image-size", "big"], "96x128"),
        (["--image-size", "0"], "image_size: 0 is out of range"),
        (["--augment", "yes"], "none, shift or flip"),
        (["--model", "./absent"], "absent: is not a folder"),
        (["--model", "dinov2"], "a published name as OWNER/NAME"),
        (["--source", "a.csv"], "holds text, not images. Fix: name a model for text"),
    ],
)
def test_bad_flags_get_a_message(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_models.table(tmp_path / "a.csv")
    done = command("run", *flags, *FAST)
    assert done.status == 2 and message in done.err


def test_a_size_of_the_wrong_type_is_one_problem(tmp_path):
    done = run(tmp_path, 'image_size = "8"\nstreams = ["digits"]\nmethods = ["naive"]')
    expected = "'8' is not allowed. Fix: give a whole number, or [height, width]."
    assert done.err.strip() == f"Error: image_size: {expected}"


def test_told_the_task_is_the_accuracy_of_each_experiences_subnetwork(tmp_path):
    # The same images under new classes, so that a router can only guess.
    text = """
        epochs = 8
        train_limit = 240
        test_limit = 100
        image_size = 8
        streams = [{name = "twice", sources = ["digits", "digits"], scenario = "class"}]
        models = [{name = "mlp", width = 32}]
        methods = [{name = "grapa-plus", batch_size = 30, lr = 0.01}]
    """
    done = run(tmp_path, text)
    assert "told the task" in done.out, done.err
    result = load_runs(tmp_path / "out")[0].result
    assert result.matrix[0][0] > result.told_task[0] > 70  # The router helped it then.
    assert sum(result.told_task) > sum(result.matrix[-1]) + 30
    seconds = result.task_cpu_seconds
    assert len(seconds) == 2
    assert sum(seconds) == pytest.approx(result.cpu_seconds, abs=0.01)


def test_a_tasks_bytes_are_its_head_biases_and_changes():
    benchmark = named_benchmark("digits", image_size=2, channels=1, train_limit=10)
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 300), nn.Linear(300, 10))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    strategy = LoRA(
        model=network, optimizer=optimizer, rank=1, router=False, train_epochs=1
    )
    strategy.train(benchmark.train_stream)
    expected = [4 * ((4 + 300) + 300 + 301 * classes) for classes in (10, 4, 2)]
    assert task_bytes(strategy.model) == expected
    assert task_bytes(network) == []


@pytest.mark.slow
def test_a_classifier_grows_in_a_study_on_cached_features(tmp_path):
    base = tiny_models.timm_model(tmp_path / "vit").as_posix()
    text = f"""
        epochs = 1
        train_limit = 300
        test_limit = 100
        unknown_inputs = true
        streams = [{{name = "d", sources = ["digits"], scenario = "class", splits = 5}}]
        models = [{{name = "{base}", cached = "layers"}}]
        methods = [{{name = "graft", grow = true}}, "slda"]
    """
    done = run(tmp_path, text)
    assert done.status == 0, done.err
    for each in load_runs(tmp_path / "out"):
        assert each.result.acc > 18 and not each.result.routing
        assert each.result.stored_bytes < 100_000  # The base is no part of it.
        grows = each.group.method.startswith("graft")
        assert (each.result.unknown_auroc is not None) == grows
