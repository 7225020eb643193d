"""Tables of prompts with their answers, and of sentences with a tag for each word."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._errors import refusal
from ...subnets.objectives import Objective
from .columns import find_column, other_columns, place_of
from .labelled_tables import Reading, tables_of
from .limits import MAX_HELD
from .source import Source, Split, counted_note, listed
from .tables import CellError, Table, cell_text, read_table, tables_in

#: The usual names of columns, the likeliest first.
PROMPTS = ("input", "prompt", "question", "instruction", "source", "text")
_ANSWERS = (
    "output",
    "outputs",
    "answer",
    "answers",
    "response",
    "completion",
    "target",
)
_WORDS, _TAGS = ("tokens", "words"), ("tags", "ner_tags", "labels")
# The marks of the schemes BIOES and BILOU, as those of BIO.
_MARKS = {"B": "B", "S": "B", "U": "B", "I": "I", "E": "I", "L": "I"}


def read_sequences(path: Path, reading: Reading, objective: Objective) -> Source:
    """Read a source. A sample's label is the JSON of its answers, or of its tags."""
    name, files = path.resolve().name if path.is_dir() else path.stem, tables_of(path)
    unused = [table.name for table in tables_in(path) if table not in files]
    notes = [*counted_note(unused, "table(s) are not used")]
    usual = (PROMPTS, _ANSWERS) if objective.generates else (_WORDS, _TAGS)
    splits, unreadable, columns = [], dict[str, str](), []
    for file in files:
        table = read_table(file, [reading.text_column, reading.label_column], MAX_HELD)
        columns.append(_columns(table, reading, usual, notes))
        samples, places = [], [place_of(table, column) for column in columns[-1]]
        read = _prompt_and_answers if objective.generates else _words_and_tags
        for number, row in (pair for pair in table.rows if pair[1]):
            try:
                samples.append(read(*(row[place] for place in places)))
            except CellError as error:
                unreadable[f"{file}, row {number}"] = f"holds {error}"
        if not samples:
            why = next((f" (a row {why})" for why in unreadable.values()), "")
            reason = f"has no usable row in the columns {listed(columns[-1])}{why}"
            raise refusal(str(file), reason, "correct them, or name others")
        splits.append(Split(samples.copy, len(samples)))
    return Source(
        name,
        splits,
        file=str(path),
        notes=tuple(dict.fromkeys(notes)),
        unreadable=unreadable,
        columns=columns[0],
    )


def _columns(
    table: Table, reading: Reading, usual: Sequence[Sequence[str]], notes: list[str]
) -> tuple[str, str]:
    """Choose the columns of the inputs and of the outputs, and note a guess."""
    given = {"text": reading.text_column, "label": reading.label_column}
    found = {r: n and find_column(table, r, n) for r, n in given.items()}
    for role, names in zip(given, usual, strict=True):
        free = {c.casefold(): c for c in other_columns(table, found.values())}
        found[role] = found[role] or next((free[n] for n in names if n in free), None)
    others = other_columns(table, found.values())
    missing = [role for role, name in found.items() if not name]
    if len(missing) == len(others) == 1:
        found[missing.pop()] = others.pop()
    inputs, outputs = found.values()
    if not inputs or not outputs or inputs == outputs:
        role = missing[-1] if missing else "label"
        name = usual[role == "label"][0]
        reason = f"has no evident column of {name} among {listed(table.columns)}"
        remedy = f"add one that is named {name!r}, or pass {role}_column="
        raise refusal(str(table.path), reason, remedy)
    if others and None in given.values():
        read = f"{inputs!r} and {outputs!r} are read"
        notes.append(f"{read}; not used: {listed(others)}")
    return inputs, outputs


def _prompt_and_answers(prompt: Any, answers: Any) -> tuple[str, str]:
    texts = map(cell_text, answers if isinstance(answers, list) else [answers])
    text, accepted = cell_text(prompt), list(filter(None, texts))
    if not (text and accepted):
        raise CellError("no answer" if text else "no input")
    return text, json.dumps(accepted)


def _words_and_tags(*cells: Any) -> tuple[tuple[str, ...], str]:
    words, tags = (
        list(map(cell_text, c)) if isinstance(c, list) else cell_text(c).split()
        for c in cells
    )
    if not any(words) or len(words) != len(tags) or not all(tags):
        raise CellError(f"{len(words)} words and {sum(map(bool, tags))} tags")
    if all(map(str.isdecimal, tags)):
        raise CellError("numbers, where tags need names such as O, B-city and I-city")
    return tuple(words), json.dumps(list(map(_in_bio, tags)))


def _in_bio(tag: str) -> str:
    return re.sub(r"^([BSUIEL])-", lambda mark: f"{_MARKS[mark[1]]}-", tag)
