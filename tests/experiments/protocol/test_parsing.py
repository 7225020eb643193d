from pathlib import Path

import pytest

from avalanche_isolation import IsolationError
from avalanche_isolation.experiments.protocol.cells import Cell, Component, Settings
from avalanche_isolation.experiments.protocol.parsing import (
    parse_protocol,
    read_document,
)
from tests.experiments.helpers import MODEL, STREAM, TINY, run


def parse(**content):
    content = {"streams": ["digits"], "methods": ["naive"], **content}
    return parse_protocol(content, "study", Path())


def test_a_sweep_gives_a_labelled_variant_for_each_point():
    sweep = {"alpha": [1, 5], "model_options": [{"width": 4}]}
    protocol = parse(methods=[{"name": "lwf", "label": "L", "lr": 0.1, "sweep": sweep}])
    first, second = protocol.methods
    assert (first.label, second.label) == (
        "L (alpha=1, width=4)",
        "L (alpha=5, width=4)",
    )
    assert second.values == {"lr": 0.1, "alpha": 5, "model_options": {"width": 4}}


def test_one_error_names_every_typo_with_the_nearest_name():
    with pytest.raises(IsolationError) as error:
        parse(epoch=3, streams=["mfk"], models=["cnn_8"], methods=["GRAPPA"])
    remedies = [problem.remedy for problem in error.value.problems]
    assert remedies == [f"write {n!r}" for n in ("epochs", "mfkt", "cnn8", "grapa")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"epochs": 0}, "epochs: 0 is not allowed"),
        ({"epochs": True}, "valid integer"),
        ({"lr": "0.1"}, "lr: '0.1' is not allowed"),
        ({"lr": float("nan")}, "NaN"),
        ({"optimizer": "adma"}, "'adam', 'adamw' or 'sgd'"),
        ({"version": 2}, "version: 2 is not allowed"),
        ({"seeds": [1, 1]}, "a seed is repeated"),
        ({"methods": []}, "at least 1 item"),
        ({"methods": [{"label": "x"}]}, "methods.0.name: it is missing"),
        ({"methods": ["ewc", "ewc"]}, "the label is repeated"),
        ({"reference": "naiv"}, "write 'naive'"),
        ({"methods": [{"name": "ewc", "tune": {"lr": [0.1, -1]}}]}, "ewc: lr: -1"),
        ({"methods": [{"name": "ewc", "lr": 1, "tune": {"lr": [1]}}]}, "set and tuned"),
        ({"models": [{"name": "mlp", "tune": {"width": [1]}}]}, "only a method"),
        (
            {
                "methods": [
                    {"name": "ewc", "sweep": dict.fromkeys("abcdefgh", [0] * 99)}
                ]
            },
            "the limit is 100,000",
        ),
    ],
)
def test_bad_values_are_refused(content, message):
    with pytest.raises(IsolationError, match=message):
        parse(**content)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "p.toml"
    path.write_text('title = "é"\nepochs = 2\n', encoding="utf-8-sig", newline="\r\n")
    assert read_document(path) == {"title": "é", "epochs": 2}
    path.write_text("epochs = 2", encoding="utf-16")
    with pytest.raises(IsolationError, match="save it as UTF-8"):
        read_document(path)
    path.write_text("\nepochs = 0,2")
    with pytest.raises(IsolationError, match="line 2"):
        read_document(path)


def test_options_are_checked_by_name_and_value_before_any_training(tmp_path):
    methods = """methods = [
        "naive",
        {name = "ewc", ewc_lamda = 3},
        {name = "lwf", tune = {alpha = [1, -1]}},
        {name = "grapa", budget = 2},
        {name = "grapa-fixed-rate", rate = 1.5},
        {name = "h2", batch_statistics = true},
        {name = "packnet", weight_decay = 0.1},
        {name = "independent", model_options = {widht = 4}},
        {name = "nowhere:Method"},
    ]"""
    streams = STREAM.replace("]", ', {name = "digits-domains", ordre = "reversed"}]')
    ended = run(tmp_path, TINY + streams + MODEL + methods)
    assert ended.status == 2
    for expected in [
        "9 problems",
        "write 'ewc_lambda'",
        "lwf: alpha: -1 is out of range",
        "grapa: budget: 2 is out of range",
        "rate: 1.5 is out of range",
        "h2: batch_statistics",
        "packnet: weight_decay",
        "write 'width'",
        "No module named 'nowhere'",
        "write 'order'",
    ]:
        assert expected in ended.err
    assert not (tmp_path / "out").exists()


def cell(**changes):
    parts = {kind: Component(name=kind) for kind in ("stream", "model", "method")}
    return Cell(**{**parts, "settings": Settings(), "seed": 0, **changes})


def test_the_key_changes_with_whatever_changes_the_numbers():
    variants = [
        cell(),
        cell(seed=1),
        cell(digests=("other data",)),
        cell(settings=Settings(lr=0.1)),
        cell(settings=Settings(evaluate_on="validation")),
        cell(settings=Settings(evaluate_on="validation", validation=0.2)),
        cell(model=Component(name="model", options={"a": 1})),
        cell(method=Component(name="method", options={"a": 1})),
        cell(method=Component(name="method", options={"a": True})),
    ]
    assert len({variant.key for variant in variants}) == len(variants)


def test_the_key_ignores_spelling_and_location():
    def key(sources, **options):
        stream = Component(name="sources", options={"sources": sources})
        return cell(stream=stream, method=Component(name="m", options=options)).key

    assert key(["here"], a=1, b=2) == key(["there"], b=2.0, a=1)
    assert cell(settings=Settings(epochs=9, validation=0.3)).key == cell().key
