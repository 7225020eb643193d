"""Studies score generated answers, and the committed protocols run."""

import pytest

from avalanche_isolation.experiments import load_runs
from tests.experiments.helpers import rows, run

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
