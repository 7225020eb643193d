"""A stored result belongs to its key, whatever is edited and when."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from avalanche_isolation import IsolationError
from avalanche_isolation.experiments import load_runs
from avalanche_isolation.experiments.results import stored_result
from avalanche_isolation.experiments.running import cell_run, digests, import_paths
from avalanche_isolation.experiments.running.cell_training import CellTraining
from tests.experiments.helpers import MODEL, STREAM, TINY, cells, command, run, untimed

pytestmark = pytest.mark.slow
BASE = TINY + STREAM + MODEL
NETWORK = """
from functools import partial
from avalanche_isolation.models import MLP
net = partial(MLP, width=16)
"""
LAZY = """
from avalanche_isolation.training.baselines import FineTuning
class Lazy(FineTuning):
    def backward(self):
        import own_helper
        super().backward()
"""


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Makes ``tmp_path`` importable, and gives a function that forgets its modules."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("own_")]:
            del sys.modules[name]
        import_paths._sources.clear()
        import_paths.import_file.cache_clear()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield forget
    forget()


def when_training(monkeypatch, action):
    """Call ``action`` with the index of each experience, before it is trained."""
    train = CellTraining._train

    def acting(session, experience, index):
        action(index)
        train(session, experience, index)

    monkeypatch.setattr(CellTraining, "_train", acting)


@pytest.mark.parametrize(
    ("edited", "counts"),
    [
        ("named.py", True),
        ("own_parts/__init__.py", True),
        ("own_parts/layers.py", True),
        ("own_parts/deep/sizes.py", True),
        ("own_late.py", True),
        ("own_parts/unused.py", False),
    ],
)
def test_the_named_file_and_its_local_imports_count(
    tmp_path, new_process, edited, counts
):
    files = {
        "named.py": NETWORK + "from own_parts import layers\ndef f(): import own_late",
        "own_parts/__init__.py": "",
        "own_parts/layers.py": "import torch\ndef f(): from .deep.sizes import WIDTH",
        "own_parts/deep/sizes.py": "from .. import layers\nWIDTH = 3",
        "own_parts/unused.py": "",
        "own_late.py": "",
    }
    (tmp_path / "own_parts/deep").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = digests.code_digest("named.py:net", tmp_path)
    for name in "own_late", "own_parts.deep.sizes":
        __import__(name)
    assert digests.code_digest("named.py:net", tmp_path) == before
    (tmp_path / edited).write_text(files[edited] + "\nEDITED = 1")
    assert digests.code_digest("named.py:net", tmp_path) == before
    new_process()
    assert (digests.code_digest("named.py:net", tmp_path) != before) == counts


CODE = """
class Net:
    def f(self, a, *, b=None):
        if a:
            print("text")
        return {**a, 1: a[1:]}
    def g(self): pass
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        (
            "class Net:",
            '"The module."\n# A note.\nclass Net:  # More.\n    "Net."',
            False,
        ),
        (
            "        if a:",
            '        """Größe.\n\n        More."""\n\n        if a:',
            False,
        ),
        ("pass", '"Nothing."', False),
        ('("text")', "(\n'text',\n)", False),
        ("\n", "\r\n", False),
        ('"text"', '"text # 1"', True),
        ('"text"', 'b"text"', True),
        ("        return", "            return", True),
        ("b=None", "b", True),
        ("b=None", "b=0", True),
        ("[1:]", "[:1]", True),
        ("1: a", "1.0: a", True),
    ],
)
def test_comments_and_docstrings_do_not_count(tmp_path, new_process, old, new, counts):
    def digest(named, imported):
        (tmp_path / "named.py").write_bytes(f"import own_part\n{named}".encode())
        (tmp_path / "own_part.py").write_bytes(imported.encode())
        new_process()
        return digests.code_digest("named.py:Net", tmp_path)

    edited, before = CODE.replace(old, new), digest(CODE, CODE)
    assert (digest(edited, CODE) != before) == counts
    assert (digest(CODE, edited) != before) == counts


def test_a_process_that_has_read_a_file_keeps_to_it(tmp_path, monkeypatch):
    path, edited = tmp_path / "nets.py", NETWORK.replace("16", "32")
    path.write_text(NETWORK)
    when_training(monkeypatch, lambda index: path.write_text(edited))
    text = TINY + STREAM + 'models = ["nets.py:net"]\nmethods = ["naive", "lwf"]'
    sizes = []
    for _ in range(2):
        assert run(tmp_path, text).status == 0
        sizes.append(
            {r.result.used_params for r in load_runs(tmp_path / "out", "study")}
        )
    assert sizes == [{(193 + w + 1) * w + (w + 1) * 16} for w in (16, 32)]
    assert len(cells(tmp_path / "out")) == 4


def test_a_worker_that_reads_an_edited_file_stores_nothing(tmp_path, monkeypatch):
    def edit(index):
        if index == 2:
            (tmp_path / "nets.py").write_text(NETWORK.replace("16", "32"))

    def in_a_new_worker(*arguments):
        import_paths.import_file.cache_clear()
        return resumed(*arguments)

    resumed = cell_run._resumed
    monkeypatch.setattr(cell_run, "_resumed", in_a_new_worker)
    when_training(monkeypatch, edit)
    (tmp_path / "nets.py").write_text(NETWORK)
    text = TINY + STREAM + 'models = ["nets.py:net"]\nmethods = ["naive", "lwf"]'
    ended = run(tmp_path, text)
    assert ended.status == 1
    assert "lwf / seed 0: nets.py:net: it has changed since the study" in ended.err
    assert [r.group.method for r in load_runs(tmp_path / "out")] == ["naive"]


def test_code_that_training_imports_after_an_edit(tmp_path, monkeypatch, new_process):
    (tmp_path / "mine.py").write_text(LAZY)
    (helper := tmp_path / "own_helper.py").write_text("")
    when_training(monkeypatch, lambda index: helper.write_text("EDITED = 1"))
    ended = run(tmp_path, BASE + 'methods = ["mine.py:Lazy"]')
    assert "mine.py:Lazy: it has changed" in ended.err
    assert not cells(tmp_path / "out")


def test_data_that_is_edited_during_a_study_stores_nothing(tmp_path, monkeypatch):
    def save(seed):
        x = np.random.default_rng(seed).integers(256, size=(40, 8, 8), dtype=np.uint8)
        np.savez(tmp_path / "a.npz", x_train=x, y_train=np.arange(40) % 2)

    save(0)
    when_training(monkeypatch, lambda index: save(1))
    stream = 'streams = [{name = "mine", sources = ["a.npz"]}]\n'
    ended = run(tmp_path, TINY + stream + MODEL + 'methods = ["naive", "lwf"]')
    assert "lwf / seed 0: a: it has changed" in ended.err
    assert [r.group.method for r in load_runs(tmp_path / "out")] == ["naive"]


def test_an_edit_or_a_new_version_of_the_package_counts(tmp_path, monkeypatch):
    def digest():
        monkeypatch.setattr(digests, "_ROOT", tmp_path)
        found = digests._package_sources()
        monkeypatch.setattr(digests, "_BEFORE_IMPORTS", found)
        return digests.package_digest.__wrapped__()

    (tmp_path / "cli").mkdir()
    first = digest()
    (tmp_path / "cli/run.py").write_text("A = 1")
    assert digest() == first
    (tmp_path / "method.py").write_text("A = 1")
    with pytest.raises(IsolationError, match="while it was being imported"):
        digests.package_digest.__wrapped__()
    edited = digest()
    (tmp_path / "method.py").write_text('"""What it is."""\nA = 1  # And why.')
    assert digests.package_digest.__wrapped__() == digest() == edited
    monkeypatch.setattr(digests, "version", lambda name: "99")
    assert len({first, edited, digest()}) == 3


def test_a_file_copied_under_another_key_is_refused(tmp_path):
    text = BASE + 'methods = ["naive", "lwf"]'
    run(tmp_path, text)
    lwf, naive = sorted((tmp_path / "out/cells").iterdir())
    assert load_runs(tmp_path / "out")[0].result.cell.digests[-1] == (
        digests.package_digest()
    )
    shutil.copy(naive, lwf)
    for ended in run(tmp_path, text), command("report", tmp_path / "out"):
        assert ended.status == 2
        assert f"{lwf}: it holds the result of another cell" in ended.err


def test_every_committed_result_belongs_to_its_key():
    folder = Path(__file__).parents[3] / "benchmarks/results/manual"
    keys = [path.stem for path in folder.glob("cells/*.json")]
    assert keys and all(stored_result(folder, key) for key in keys)


def zero_the_end(scratch):
    path = scratch / "2.safetensors"
    path.write_bytes(path.read_bytes()[:-4000] + bytes(4000))


def make_it_another_seeds(scratch):
    content = json.loads((scratch / "checkpoint.json").read_bytes())
    content["results"][0]["cell"]["seed"] = 1
    (scratch / "checkpoint.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    "damage",
    [
        zero_the_end,
        make_it_another_seeds,
        lambda scratch: (scratch / "2.safetensors").unlink(),
        lambda scratch: (scratch / "checkpoint.json").write_text("{"),
    ],
)
def test_a_bad_checkpoint_starts_the_cell_again(tmp_path, monkeypatch, damage):
    def fail_once(index):
        trained.append(index)
        if trained == [0, 1, 2]:
            raise MemoryError

    text, trained = BASE + 'methods = ["naive"]', []
    run(tmp_path, text, out="unbroken")
    when_training(monkeypatch, fail_once)
    assert run(tmp_path, text).status == 1
    damage(next(tmp_path.glob("out/partial/*/checkpoint.json")).parent)
    assert run(tmp_path, text).status == 0
    assert trained == [0, 1, 2] * 2
    expected = untimed(tmp_path / "unbroken/results.csv")
    assert untimed(tmp_path / "out/results.csv") == expected
