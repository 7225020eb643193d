"""The commands of ``docs/learner.md`` run, and print what the page shows.

Tiny models and made-up data stand in, so only the form of each line is compared. With
``ISOLATION_TEST_DOWNLOADS=1`` the page also runs as written, on real data, and ``-s``
prints the output that it shows.
"""

import csv
import glob
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from avalanche_isolation.cli import rows
from avalanche_isolation.learner.learn.options import DEFAULT_BACKBONES
from tests.benchmarks import tiny_models
from tests.experiments.helpers import command
from tests.learner import helpers as h

PAGE = (Path(__file__).parents[2] / "docs" / "learner.md").read_text("utf-8")
PHOTOS = {
    "birds": ["emu", "flamingo", "ibis", "pigeon"],
    "instruments": ["accordion", "euphonium", "mandolin", "saxophone"],
    "insects": ["ant", "butterfly", "dragonfly", "mayfly"],
}
NEW = {"ibis": "ibis", "mandolin": "mandolin", "chair": "windsor_chair"}
TEXTS = {
    "tickets": ("banking77", "transaction_charged_twice exchange_rate pin_blocked"),
    "requests": ("snips", "PlayMusic GetWeather BookRestaurant"),
}
INBOX = ["I was charged twice", "Play some jazz"]


def made_up(monkeypatch):
    for place, name in enumerate(PHOTOS):
        colours = list(h.COLOURS)[2 * place : 2 * place + 2]
        h.photos(Path("photos", name), dict(zip(PHOTOS[name], colours, strict=False)))
    for name in NEW:
        shutil.copy("photos/birds/emu/00.png", f"new/{name}.jpg")
    tiny_models.table(Path("tickets.csv"), ["ant", "bee"])
    tiny_models.table(Path("requests.csv"), ["cat", "dog"])
    monkeypatch.setitem(DEFAULT_BACKBONES, "image", tiny_models.timm_model(Path("vit")))
    monkeypatch.setitem(DEFAULT_BACKBONES, "text", tiny_models.bert(Path("bert")))


def real(root):
    for part in "train", "test":
        source = root / "photos" / "caltech101" / part
        for name, classes in PHOTOS.items():
            for each in classes:
                shutil.copytree(source / each, Path("photos", name, part, each))
    for name, each in NEW.items():
        shutil.copy(min((source / each).iterdir()), f"new/{name}.jpg")
    for name, (dataset, labels) in TEXTS.items():
        lines = (root / "text" / dataset / "test.tsv").read_text("utf-8").splitlines()
        pairs = [line.split("\t") for line in lines]
        with open(f"{name}.csv", "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                p for p in pairs if p[1] in f"label {labels}".split()
            )


def form(text, exact):
    """The first word of each line that is no class's row, or all but the figures."""
    lines = [line for line in text.splitlines() if not re.search(r"% +\d+/\d+$", line)]
    masked = [re.sub(r"\d[\d,.]*", "0", line).split() for line in lines]
    return [w if exact and w[0] != "worst" else w[0] for w in masked]


@pytest.mark.slow
@pytest.mark.parametrize("data", ["made up", "real"])
def test_the_commands_print_what_the_page_shows(data, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new").mkdir()
    Path("inbox.csv").write_text("\n".join(["text", *INBOX]))
    if data == "made up":
        made_up(monkeypatch)
    elif os.environ.get("ISOLATION_TEST_DOWNLOADS"):
        real(request.getfixturevalue("data_root"))
    else:
        pytest.skip("it downloads two models; set ISOLATION_TEST_DOWNLOADS=1")
    monkeypatch.setattr(rows, "chosen_format", lambda *_: "table")  # As on a terminal.
    blocks = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
    steps, found = blocks.split("$ avalanche-isolation ")[1:], []
    assert len(steps) >= 7
    for line, _, shown in (step.partition("\n") for step in steps):
        words = [p for w in shlex.split(line) for p in sorted(glob.glob(w)) or [w]]
        if data == "made up":  # Their models have one size.
            words = [word for word in words if word not in ("--image-size", "112")]
        ended = command(*words)
        assert ended.status == 0, ended.err
        print(f"$ avalanche-isolation {line}\n{ended.out}", end="", file=sys.stderr)
        found.append([form(text, data == "real") for text in (ended.out, shown)])
    assert [pair for pair in found if pair[0] != pair[1]] == []
