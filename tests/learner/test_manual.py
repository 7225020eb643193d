"""The commands of ``docs/learner.md`` run, and print what the page shows.

Tiny models and made-up data stand in, so only the form of each line is compared. With
``ISOLATION_TEST_DOWNLOADS=1`` the page also runs as written, on real data, and ``-s``
prints the output that it shows.
"""

import csv
import glob
import os
import random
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
}
NEW = {"ibis": "ibis", "mandolin": "mandolin", "chair": "windsor_chair"}
INTENTS = [
    *("transaction_charged_twice", "exchange_rate", "pin_blocked"),
    *("card_arrival", "card_delivery_estimate"),
]
INBOX = ["I was charged twice", "Where is my new card?", "Play some jazz"]


def write_weeks(texts):
    """The table as it grows. In week 2 one row has a wrong label."""

    def taken(intents, rows):
        return [[text, name] for name in intents for text in texts[name][rows]]

    right, wrong = (taken(INTENTS, slice(20)) for _ in range(2))
    wrong[15][1] = INTENTS[1]
    weeks = {"week1": taken(INTENTS[:3], slice(10)), "week2": wrong, "week3": right}
    for name, table in (weeks | {"checked": taken(INTENTS, slice(20, 40))}).items():
        Path(name).mkdir()
        with open(f"{name}/tickets.csv", "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["text", "label"], *table])


def made_up(monkeypatch):
    for place, name in enumerate(PHOTOS):
        colours = list(h.COLOURS)[2 * place : 2 * place + 2]
        h.photos(Path("photos", name), dict(zip(PHOTOS[name], colours, strict=False)))
    for name in NEW:
        shutil.copy("photos/birds/emu/00.png", f"new/{name}.jpg")
    draw, topics = random.Random(0), (h.WORDS[6 * i :][:6] for i in range(len(INTENTS)))
    texts = [[" ".join(draw.choices(own, k=8)) for _ in range(40)] for own in topics]
    write_weeks(dict(zip(INTENTS, texts, strict=True)))
    monkeypatch.setitem(DEFAULT_BACKBONES, "image", tiny_models.timm_model(Path("vit")))
    monkeypatch.setitem(DEFAULT_BACKBONES, "text", h.wordy_bert(Path("bert")))


def real(root):
    for part in "train", "test":
        source = root / "photos" / "caltech101" / part
        for name, classes in PHOTOS.items():
            for each in classes:
                shutil.copytree(source / each, Path("photos", name, part, each))
    for name, each in NEW.items():
        shutil.copy(min((source / each).iterdir()), f"new/{name}.jpg")
    lines = (root / "text" / "banking77" / "test.tsv").read_text("utf-8").splitlines()
    pairs = [line.split("\t") for line in lines]
    write_weeks({name: [p[0] for p in pairs if p[-1] == name] for name in INTENTS})


def form(text, exact):
    """The first word of each line but the rows of lists, or all but the figures."""
    listed = r"% +\d+/\d+$|^\d\.\d{4} "
    lines = [line for line in text.splitlines() if not re.search(listed, line)]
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
