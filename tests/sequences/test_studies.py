"""Studies score generated answers, and the committed protocols run."""

import pytest

from avalanche_isolation.cli import request
from avalanche_isolation.experiments import load_runs
from avalanche_isolation.experiments.protocol.parsing import (
    parse_protocol,
    read_document,
)
from benchmarks.language import PROTOCOLS
from tests.experiments.helpers import rows, run
from tests.sequences import tiny

pytestmark = pytest.mark.slow


def test_a_study_reports_rouge_exact_match_and_routing(folders, tmp_path):
    root = folders["llama"].parent.as_posix()
    done = run(
        tmp_path,
        f"""
        epochs = 6
        batch_size = 16
        lr = 0.01
        models = ["{root}/llama"]
        methods = ["lora", "naive", "independent"]
        [[streams]]
        name = "both"
        sources = ["{root}/animals.jsonl", "{root}/colours.jsonl"]
        objective = "generation"
        scenario = "domain"
        max_answer_length = 6
        """,
    )
    assert done.status == 0, done.out + done.err
    assert "ROUGE-L" in done.out and "exact match" in done.out
    found = {r.group.method: r.result for r in load_runs(tmp_path / "out", "study")}
    lora, naive, separate = found.values()
    assert (
        lora.routing_acc == 100 and lora.bwt == 0 and lora.told_task == lora.matrix[-1]
    )
    assert min(lora.exact_match, separate.exact_match) > 90 and naive.bwt < -30
    assert {row["metric"] for row in rows(tmp_path / "out" / "results.csv")} == {
        "ROUGE-L"
    }


@pytest.mark.parametrize(
    ("name", "kind"),
    [("superni-tuning", "t5"), ("causal", "llama"), ("tagging", "bert")],
)
def test_every_method_of_a_protocol_runs(name, kind, folders, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    document = read_document(PROTOCOLS / f"language-{name}.toml")
    parse_protocol(document, name, PROTOCOLS)
    sources = [folders[kind].with_name(f"{task}.jsonl") for task in tiny.TASKS]
    limits = {"max_length": 20, "max_answer_length": 4}
    if name == "tagging":
        sentences = [{"tokens": s, "tags": s} for s in tiny.sentences(["ant", "bee"])]
        sources, limits = [tiny.write_rows(tmp_path / "words.jsonl", sentences)], {}
    document["streams"][0] |= {"sources": list(map(str, sources)), **limits}
    for method in document["methods"]:
        grid = method.pop("tune", {}) | method.pop("sweep", {})
        method |= {key: values[0] for key, values in grid.items()}
        method["name"] = method["name"].replace("rivals.py", f"{PROTOCOLS}/rivals.py")
    document |= {"models": [str(folders[kind])], "seeds": [0]}
    document |= {"epochs": 1, "train_limit": 32}
    monkeypatch.setattr(request, "read_document", lambda _: document)
    done = run(tmp_path, "")
    assert done.status == 0, done.out + done.err
    runs = load_runs(tmp_path / "out", "study")
    assert len(runs) == len(document["methods"])
    assert all(None not in each.result.matrix[-1] for each in runs)
