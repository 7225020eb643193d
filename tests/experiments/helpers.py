import contextlib
import csv
import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from avalanche_isolation.cli import main

SAMPLE = Path(__file__).with_name("sample-v1")
TINY = """
epochs = 2
train_limit = 128
test_limit = 60
lr = 0.01
batch_size = 32
"""
STREAM = 'streams = [{name = "digits", image_size = 8}]\n'
DOMAINS = 'streams = [{name = "digits-domains", image_size = 8}]\n'
MODEL = 'models = [{name = "mlp", width = 16}]\n'


def command(*arguments, encoding="utf-8"):
    """Run the command line in this process."""
    out = io.TextIOWrapper(io.BytesIO(), encoding)
    err = io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace")
    with (
        mock.patch.object(sys, "argv", ["avalanche-isolation", *map(str, arguments)]),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as end:
            status = end.code
    out.seek(0)
    err.seek(0)
    return SimpleNamespace(status=status, out=out.read(), err=err.read())


def run(folder, text, *flags, name="study", out="out"):
    """Write a protocol and run it, in one process and without a report."""
    path = folder / f"{name}.toml"
    path.write_text(text, encoding="utf-8")
    flags = ("--jobs", 1, "--no-report", "--device", "cpu", *flags)
    return command("run", path, "--out", folder / out, *flags)


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def untimed(path):
    """The rows of a results.csv, without the columns that a clock fills."""
    return [{k: v for k, v in r.items() if "seconds" not in k} for r in rows(path)]


def cells(out):
    """Each result file's bytes, by name."""
    return {path.name: path.read_bytes() for path in (out / "cells").glob("*.json")}
