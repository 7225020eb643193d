"""Tables as spreadsheets and programs save them."""

import json

import pytest

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks.sources.labelled_tables import Reading, open_texts

ROWS = [("café, please", "1"), ('"Hi" she said', "2"), ("NA", "None"), ("007", "1")]
CLEAN = 'text,label\n"café, please",1\n"""Hi"" she said",2\nNA,None\n007,1\n'
BODY = CLEAN.partition("\n")[2]
TABS = "".join(f"{text}\t{label}\n" for text, label in ROWS)
SAVED = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": 'sep=;\nText;Label\ncafé, please;1\n"""Hi"" she said";2\n'
    "NA;None\n007;1",
    "title.csv": f"Tickets of May,\n\n{CLEAN}",
    "padded.csv": CLEAN.replace("\n", ",,\n") + ",,,\n\n",
    "spaces.csv": " Sentence , Class\n"
    + BODY.replace(",1", ", 1").replace(" ", "\u00a0"),
    "decimals.csv": CLEAN.replace(",2", ",2.0"),
    "exponents.csv": CLEAN.replace(",2", ",2.00E+00").replace("7,1", "7,1E+00"),
    "wide digits.csv": CLEAN.replace(",2", ",\N{FULLWIDTH DIGIT TWO}"),
    "joined.csv": CLEAN.replace("NA,", "text,label\nNA,"),
    "one usual name.csv": f"complaint,category\n{BODY}",
    "numbered.csv": "".join(
        f"{n or ''},{s}\n" for n, s in enumerate(CLEAN.splitlines())
    ),
    "bare.tsv": f"text\tlabel\n{TABS}",
    "tabs.csv": f"text\tlabel\n{TABS}",
    "quoted.tsv": "text\tlabel\n" + TABS.replace('"Hi" she said', '"""Hi"" she said"'),
    "lines.jsonl": "".join(
        json.dumps({"label": int(y) if y.isdigit() else y, "text": x}) + "\r\n"
        for x, y in ROWS
    ),
}


def read(path, content, text_column=None, label_column=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_texts(0, path, Reading(text_column, label_column))


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_clean_rows(tmp_path, name):
    source = read(tmp_path / name, SAVED[name])
    assert (source.train.samples(), source.notes, source.unreadable) == (ROWS, (), {})


def test_quotation_marks_in_tsv_swallow_no_row_and_may_hold_a_line_break(tmp_path):
    bare = read(tmp_path / "a.tsv", 'text\tlabel\n"one\ta\ntwo"\tb\n')
    assert bare.train.samples() == [('"one', "a"), ('two"', "b")]
    quoted = read(tmp_path / "a.tsv", 'text\tlabel\r\n"one\r\ntwo"\tb\r\n')
    assert quoted.train.samples() == [("one\ntwo", "b")]


def test_named_columns_win_and_a_guess_among_several_is_reported(tmp_path):
    content = "text,label,Subject,team\nlong,a,short,b\n"
    named = read(tmp_path / "a.csv", content, "subject", "team")
    assert (named.train.samples(), named.notes) == ([("short", "b")], ())
    assert "'Subject', 'team' is not used" in read(tmp_path / "a.csv", content).notes[0]
    with pytest.raises(IsolationError, match="for text_column, write 'Subject'"):
        read(tmp_path / "a.csv", content, "subjet")


@pytest.mark.parametrize(
    "slip", ["Spam", "spam.", "\N{FULLWIDTH LATIN SMALL LETTER S}pam"]
)
def test_labels_that_differ_by_a_slip_are_reported(tmp_path, slip):
    source = read(tmp_path / "a.csv", f"text,label\na,{slip}\nb,spam\nc,ham\n")
    assert repr(slip) in source.notes[0] and "'ham'" not in source.notes[0]


def test_json_that_is_no_text_or_number_is_no_label(tmp_path):
    labels = ["12345678901234567891", "Infinity", "[]", "null", "true"]
    lines = "\n\n".join(f'{{"text": "a", "label": {label}}}' for label in labels)
    source = read(tmp_path / "a.jsonl", lines)
    assert source.train.samples() == [("a", labels[0]), ("a", "True")]
    assert [place[-5:] for place in source.unreadable] == ["row 3", "row 5", "row 7"]


def test_incomplete_rows_are_named_by_their_number(tmp_path):
    path = tmp_path / "a.csv"
    assert read(path, "Title\ntext,label\na,1\n\nb\n,2\nTotal,3").unreadable == {
        f"{path}, row 5": "has no label",
        f"{path}, row 6": "has no text",
        f"{path}, row 7": "looks like a spreadsheet's row of totals",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "CSV UTF-8"),
        ("a.tsv", CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("a.xlsx", b"PK", "no readable .xlsx file.*save it again"),
        ("a.csv", BODY, "pass text_column= and label_column=.*first row"),
        ("a.csv", "body,review,label\na,b,c\n", "no evident text column among 'body'"),
        ("a.csv", "text,label,label\na,b,c\n", "two columns named 'label'"),
        (
            "a.csv",
            "text,label\nwell, no,1\n",
            "row 2 .3 cells, not 2.*put quotation marks",
        ),
        ("a.csv", 'text,label\n"open,1\nnext,2\n', "put quotation marks"),
        ("a.jsonl", "", "is empty"),
        ("a.csv", "text\nhello\n", "no row with two columns"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', "line 2.*on each line"),
        ("a.jsonl", '[{"text": "a", "label": 1}]', "line 1.*is no object"),
        ("a.csv", "text,label\n", "no row below its header"),
        ("a.csv", "text,label\n,a\n,b\n", "row 2: has no text, nor is any row"),
    ],
)
def test_an_unclear_table_is_refused_with_the_remedy(tmp_path, name, content, message):
    with pytest.raises(IsolationError, match=message):
        read(tmp_path / name, content)


def test_a_folder_gives_its_train_and_test_tables_and_reports_others(tmp_path):
    for name in ("Train.csv", "dev.csv", "~$Train.csv"):
        (tmp_path / name).write_text(CLEAN, "utf-8")
    (tmp_path / "test.tsv").write_text("text\tlabel\nhello\t3\n")
    source = open_texts(0, tmp_path, Reading())
    assert (source.train.samples(), source.test.samples()) == (ROWS, [("hello", "3")])
    assert source.notes == ("1 table(s) are not used: 'dev.csv'",)
