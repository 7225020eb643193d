"""An upgrade of transformers locks no task out."""

import shutil
from pathlib import Path

import pytest

from avalanche_isolation import IsolatedModel, Learner
from avalanche_isolation.subnets.io import files
from tests import helpers as h
from tests.formats import bases, older_library
from tests.formats.test_runs import check

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")
versions = pytest.mark.parametrize(
    "folder",
    sorted(Path(__file__).parent.glob("v[0-9]/transformers-4.45")),
    ids=lambda folder: folder.parent.name,
)


@versions
@pytest.mark.parametrize(("method", "family"), older_library.RUNS)
def test_a_run_answers_the_same_and_goes_on(folder, method, family):
    name = f"{method}-{family}"
    path = folder / f"{name}.safetensors"
    model = IsolatedModel.load(path, older_library.network(family))
    check(older_library.answers(model), folder, name)

    strategy = older_library.strategy(method, family)
    strategy.restore(path)
    strategy.train(h.toy().train_stream[2])
    assert strategy.model.subnetworks == {0: 0, 1: 1, 2: 2}
    check(older_library.answers(strategy.model), folder, name)


@versions
def test_a_model_folder_answers_the_same_and_learns_on(folder, tmp_path):
    copy = shutil.copytree(folder / "folder", tmp_path / "model")
    (task,) = [files.read(file) for file in copy.glob("tasks/*.safetensors")]
    assert any("attention" in name for name in task["subnetwork"]["changes"])
    learner = Learner(copy, device="cpu")
    check(older_library.predictions(learner), folder, "folder")
    learner.learn(bases.pictures(tmp_path / "more", ["gnu", "hen"]), epochs=1)
    assert list(learner.tasks) == ["animals", "more"]


@pytest.mark.parametrize("family", ["Dinov2", "ViT"])
def test_a_file_has_the_names_that_the_oldest_release_gave(family, tmp_path):
    """So the file can also go back to that release."""
    method = "Graft" if family == "Dinov2" else "LoRA"
    oldest = Path(__file__).parent / "v2" / "transformers-4.45"
    names = files.read(oldest / f"{method}-{family}.safetensors")["model"]["ledger"]
    strategy = older_library.strategy(method, family)
    strategy.train(h.toy().train_stream[0])
    strategy.model.save(tmp_path / "model")
    saved = files.read(tmp_path / "model")
    assert saved["model"]["ledger"].keys() == names.keys()
    assert saved["library"].startswith("transformers ")
