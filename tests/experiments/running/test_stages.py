"""Studies of online streams, and of streams that come round again."""

import pytest

from avalanche_isolation.experiments import load_runs
from tests.experiments.helpers import DOMAINS, MODEL, command, run

ONLINE = "online = true\nepochs = 1\nbatch_size = 32\nlr = 0.01\ntest_limit = 100\n"


def results(folder):
    return {found.group.method: found.result for found in load_runs(folder / "out")}


@pytest.mark.slow
def test_a_recurring_stream_is_measured_over_its_samples_and_drawn(tmp_path):
    methods = """methods = [
        {name = "grapa-plus", curves = true},
        {name = "grapa-plus", label = "seldom"},
        {name = "replay", mem_size = 60},
        "naive",
    ]"""
    text = f"rounds = 2\ntrain_limit = 1200\n{ONLINE}{DOMAINS}{MODEL}{methods}"
    done = run(tmp_path, text)
    assert done.status == 0, done.out + done.err
    found = results(tmp_path)
    ours, timeline = found["grapa-plus"], found["grapa-plus"].timeline
    assert timeline.boundaries == [600, 1200, 1800, 2400, 3000]
    assert len(timeline.samples) == 24 and timeline.samples[-1] == 3600
    # The coloured digits' task also knows plain ones, so that change need not show.
    delays = ours.delays[:2] + ours.delays[3:]
    assert ours.subnetworks == 3 and all(0 < delay < 300 for delay in delays)
    assert ours.matrix == timeline.accuracies[15::4] == found["seldom"].matrix
    assert found["replay"].delays == [] and "longest delay" in done.out
    assert found["replay"].stored_bytes > found["naive"].stored_bytes + 60 * 192
    assert command("report", tmp_path / "out").status == 0
    assert any((tmp_path / "out" / "figures").glob("*timelines.pdf"))


def test_rounds_share_a_whole_experience_out(tmp_path):
    settings = "rounds = 2\nepochs = 2\ntrain_limit = 128\ntest_limit = 60\n"
    run(tmp_path, f'{settings}{DOMAINS}{MODEL}methods = ["grapa-plus"]')
    (result,) = results(tmp_path).values()
    assert result.timeline.samples == [64, 128, 192, 256, 320, 384]
    assert result.subnetworks == 6 and result.steps == 12 and len(result.matrix) == 3


def test_task_labels_reach_a_baseline_s_heads(tmp_path):
    stream = 'streams = [{name = "digits", image_size = 8, batch_size = 4}]\n'
    done = run(
        tmp_path, f'train_limit = 40\n{ONLINE}{stream}{MODEL}methods = ["naive"]'
    )
    assert done.status == 0, done.out + done.err


@pytest.mark.parametrize(
    ("settings", "method", "said"),
    [
        (ONLINE, "grapa", "use GRAPAPlus"),
        (ONLINE, "independent", "needs whole tasks"),
        (ONLINE, "joint", "needs whole tasks"),
        (ONLINE, "packnet", "needs whole tasks"),
        ("blur = 100\n", "grapa-plus", "set online = true"),
        ("rounds = 2\n", "joint", "set it to 1"),
    ],
)
def test_what_cannot_run_is_refused_before_any_cell(settings, method, said, tmp_path):
    text = f'train_limit = 64\n{settings}{DOMAINS}{MODEL}methods = ["{method}"]'
    done = run(tmp_path, text.replace("epochs = 1", "epochs = 3"))
    assert done.status and said in " ".join(done.err.split())
    assert not list(tmp_path.glob("out/cells/*"))
