"""The manual's code runs, its links lead somewhere, and its tables are the results."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync
from PIL import Image

from benchmarks import tables
from benchmarks.tables import ROOT

CODE = re.compile(r"(?<!<!-- not run -->\n)```python\n(.*?)```", re.DOTALL)

pages = pytest.mark.parametrize("page", tables.pages(), ids=lambda page: page.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in tables.pages() if CODE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "birds/0", "birds/1", "parts/0", "parts/1":  # The pages' images.
        Path("photos", folder).mkdir(parents=True)
        for index in range(5):
            Image.effect_noise((8, 8), 50).save(f"photos/{folder}/{index}.png")
    exec("\n".join(CODE.findall(page.read_text("utf-8"))), {"__name__": "page"})


@pages
def test_the_tables_are_those_of_the_committed_results(page):
    text = page.read_text("utf-8")
    assert tables.filled(text) == text, "run python -m benchmarks.tables"


@pages
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [
                re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
            ]
            assert anchor in slugs, f"{path}#{anchor}"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all notebooks, since importing Avalanche takes as long as they do."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(cwd=tmp_path_factory.mktemp("notebooks"))
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected", "figures"),
    [
        ("quick_start", r"BWT 0\.0\n", 2),
        ("comparison", r"GRAPA +\d+\.\d +0\.0\n", 2),
        ("avalanche_baselines", r"GRAPA +9\d\.\d +0\.0 +0\.0 ", 1),
        ("routing", r"RoutedAdaptCL +9\d\.\d +0\.0\n", 3),
        ("graft", r"same logits: True\n", 1),
        ("language", r"same answers: True\n", 0),
        ("online", r"subnetworks: 3\n", 1),
        ("own_data", r"same logits: True\n", 1),
        ("new_policy", r"both +\d+\.\d +0\.0 ", 1),
    ],
)
def test_a_notebook_runs_and_shows_no_forgetting(name, expected, figures, kernel):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    for cell in notebook.cells if name in ("quick_start", "comparison") else ():
        cell.source = re.sub(r"(train_epochs\W+)[69]", r"\g<1>3", cell.source)
    for cell in notebook.cells if name == "avalanche_baselines" else ():
        cell.source = re.sub(r"(SEEDS|TRIALS) = \d", r"\1 = 1", cell.source)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client = NotebookClient(notebook, km=kernel)
    client.execute()
    client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert re.search(expected, "".join(output.get("text", "") for output in outputs))
    assert sum("image/png" in output.get("data", {}) for output in outputs) == figures
