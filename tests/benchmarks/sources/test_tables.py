"""Tables as spreadsheets and programs save them."""

import datetime
import json
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.benchmarks.sources import limits
from avalanche_isolation.benchmarks.sources.labelled_tables import Reading
from avalanche_isolation.benchmarks.sources.resolve import open_source
from avalanche_isolation.learner.predict.inputs import items_of

ROWS = [("café, please", "1"), ('"Hi" she said', "2"), ("NA", "None"), ("007", "1")]
CLEAN = 'text,label\n"café, please",1\n"""Hi"" she said",2\nNA,None\n007,1\n'
BODY = CLEAN.partition("\n")[2]
TABS = "".join(f"{text}\t{label}\n" for text, label in ROWS)
SAVED = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": 'sep=;\nText;Label\ncafé, please;1\n"""Hi"" she said";2\n'
    "NA;None\n007;1",
    "title.csv": f"Tickets of May,\n\n{CLEAN}",
    "title with a comma.csv": f"Tickets, May\nExported, 2024, by me\n{CLEAN}",
    "title of a usual name.csv": f"Review\n{CLEAN}",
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
    "array.jsonl": json.dumps([{"text": x, "label": y} for x, y in ROWS], indent=1),
    "wrapped.json": json.dumps({"rows": [{"text": x, "label": y} for x, y in ROWS]}),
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
    return open_source(path, Reading("text", text_column, label_column))


def opened(path):
    return open_source(path, Reading("text"))


def inputs(path, column=None):
    """What ``predict`` reads."""
    return [item.value for item in items_of(path, "text", column)]


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_clean_rows(tmp_path, name):
    source = read(tmp_path / name, SAVED[name])
    assert (source.splits[0].samples(), source.notes, source.unreadable) == (
        ROWS,
        (),
        {},
    )
    assert list(filter(None, inputs(tmp_path / name))) == [text for text, _ in ROWS]


def test_quotation_marks_in_tsv_swallow_no_row_and_may_hold_a_line_break(tmp_path):
    bare = read(tmp_path / "a.tsv", 'text\tlabel\n"one\ta\ntwo"\tb\n')
    assert bare.splits[0].samples() == [('"one', "a"), ('two"', "b")]
    quoted = read(tmp_path / "a.tsv", 'text\tlabel\r\n"one\r\ntwo"\tb\r\n')
    assert quoted.splits[0].samples() == [("one\ntwo", "b")]


def test_named_columns_win_and_a_guess_among_several_is_reported(tmp_path):
    content = "text,label,Subject,team\nlong,a,short,b\n"
    named = read(tmp_path / "a.csv", content, "subject", "team")
    assert (named.splits[0].samples(), named.notes) == ([("short", "b")], ())
    assert "not used: 'Subject', 'team'" in read(tmp_path / "a.csv", content).notes[0]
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
    assert source.splits[0].samples() == [("a", labels[0]), ("a", "True")]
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
        ("a.parquet", b"PAR1PAR1", "no readable .parquet file"),
        ("a.xls", b"", "format .xls.*export it as .xlsx"),
        ("a.ods", b"PK", "export it as .xlsx"),
        ("a.numbers", b"PK", "export it as .xlsx"),
        ("a.json", '[{"text": "a"', "is not JSON.*array of objects"),
        ("a.json", "7", "holds no rows"),
        ("a.json", '[{"text": {"en": "a"}, "label": 1}]', "an object, not one text"),
        ("a.jsonl", "", "is empty"),
        ("a.csv", "text\nhello\n", "no row with two columns"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', "line 2.*on each line"),
        ("a.jsonl", '["a", 1]\n["b", 2]', "line 1.*is no object"),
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
    source = open_source(tmp_path, Reading("text"))
    assert (source.splits[0].samples(), source.splits[1].samples()) == (
        ROWS,
        [("hello", "3")],
    )
    assert source.notes == ("1 table(s) are not used: 'dev.csv'",)


AWKWARD = [
    *("Dear Sir,\nmy card is lost", '"quoted" first', 'a\ttab and a "', "=cat", "NA"),
    *("text", "# no comment", "007", "a; b | c", "one\n\ntwo", "\N{ANT}\u2028b", "\\n"),
]
WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path, index=False),
    "indexed.csv": pd.DataFrame.to_csv,
    "a.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "a.xlsx": lambda table, path: table.to_excel(path, index=False),
    "indexed.xlsx": lambda table, path: table.to_excel(path, startrow=2, startcol=1),
    "a.parquet": lambda table, path: table.to_parquet(path, index=True),
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "lines.json": lambda table, path: table.to_json(path, orient="records", lines=True),
    "columns.json": pd.DataFrame.to_json,
    "records.json": lambda table, path: table.to_json(path, orient="records"),
    "split.json": lambda table, path: table.to_json(path, orient="split"),
    "table.json": lambda table, path: table.to_json(path, orient="table"),
    "lists.json": lambda table, path: path.write_text(
        json.dumps(table.to_dict("list"))
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_rows_that_pandas_wrote_come_back(tmp_path, name):
    texts = [
        f"row {n}" for n in range(1010)
    ] + AWKWARD  # Past the rows that are sampled.
    texts += ["word " * (6000 if "xlsx" in name else 30_000) + "end"]
    rows = [(text, "ab"[n % 2]) for n, text in enumerate(texts)]
    table, path = pd.DataFrame(rows, columns=["text", "label"]), tmp_path / name
    WRITERS[name](table, path)
    assert opened(path).splits[0].samples() == rows
    assert inputs(path) == texts
    WRITERS[name](table[["text"]][1008:], path)
    assert inputs(path) == texts[1008:]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "Inbox of May\ntext\nhello, world\n", ["hello, world"]),
        ("a.csv", "Inbox, May\n\nmessage\nhello\n", ["hello"]),
        ("a.csv", "text\na\n\nb\n\n\n", ["a", None, "b"]),
        ("a.csv", 'text\na\n""\n', ["a", None]),
        ("a.csv", "id,text\n1,a\n\n,\nid,text\n2,b\n,\n", ["a", None, None, "b"]),
        ("a.csv", "complaint,category\nwhy,question\n", ["why"]),
        ("a.tsv", 'text\n"Hi" she said\n"open\n', ['"Hi" she said', '"open']),
        ("a.csv", "id,text\n1,a\rb\n2,c\r\r\n", ["a b", "c"]),
        ("a.txt", "text\n\nb, c\n", ["text", None, "b, c"]),
        ("a.jsonl", '{"id": 1}\n\n{"text": [1]}\n{"text": 2}', [None, None, "2"]),
        ("a.json", '["a", null, "b"]', ["a", None, "b"]),
    ],
)
def test_predict_gets_one_input_for_each_row(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert inputs(tmp_path / name) == expected


def test_half_an_emoji_rejects_nothing(tmp_path):
    content = "text,label\ncut \ud83d,a\n".encode(errors="surrogatepass")
    assert read(tmp_path / "a.csv", content).splits[0].samples() == [
        (r"cut \ud83d", "a")
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_a_table_is_streamed(tmp_path, name):
    texts = [f"{n} " + "word " * 40 for n in range(20_000)]
    WRITERS[name](pd.DataFrame({"text": texts, "label": "a"}), tmp_path / name)
    tracemalloc.start()
    count = sum(1 for _ in items_of(tmp_path / name, "text", None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(texts) and peak < sum(map(len, texts)) / 2


def workbook(path, hidden=(), **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def edit_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


def test_a_workbook_gives_its_one_table_and_never_a_guess_among_two(tmp_path):
    table, notes = [("text", "label"), ("a", "b")], [("Made by", "me")]
    path = workbook(tmp_path / "a.xlsx", ["old"], notes=notes, old=table, new=table)
    assert opened(path).splits[0].samples() == [("a", "b")]
    with pytest.raises(IsolationError, match="several sheets, 'old', 'new'"):
        opened(workbook(path, old=table, new=table))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_workbooks_values_are_read_as_they_are_shown(tmp_path):
    labels = [True, 3, 2.5, datetime.date(2024, 5, 1), "=1+B3", "=B2", "#N/A"]
    rows = [("text", "label"), *(("a_x000D_b", label) for label in labels)]
    path = workbook(tmp_path / "a.xlsx", data=rows)
    edit_sheet(path, b"<f>1+B3</f><v />", b"<f>1+B3</f><v>4</v>")
    edit_sheet(path, b'ref="A1:B8"', b'ref="A1"')  # As some programs write it.
    edit_sheet(path, b"</worksheet>", b'<extLst><ext uri="a"/></extLst></worksheet>')
    source = opened(path)
    expected = ["True", "3", "2.5", "2024-05-01", "4"]
    assert source.splits[0].samples() == [("a\rb", label) for label in expected]
    assert "formula without a result" in source.unreadable[f"{path}, row 7"]
    assert "not labelled by '#N/A'" in source.unreadable[f"{path}, row 8"]


def test_missing_values_in_parquet_are_named(tmp_path):
    columns = {"text": ["a", None, "c", "d"], "label": [1.5, 1.5, float("nan"), None]}
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    source = opened(tmp_path / "a.parquet")
    assert source.splits[0].samples() == [("a", "1.5")]
    assert list(source.unreadable.values()) == ["has no text", *["has no label"] * 2]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_cell_past_the_limit_is_refused(tmp_path, name):
    table = pd.DataFrame({"text": ["a", "b" * (limits.MAX_CELL + 1)], "label": "a"})
    WRITERS[name](table, tmp_path / name)
    with pytest.raises(
        IsolationError, match=r"row \d: .*limit of 10,000,000 characters"
    ):
        opened(tmp_path / name)


def test_a_table_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{Reading.__module__}.MAX_HELD", 1000)
    with pytest.raises(IsolationError, match=r"past the limit.*split it"):
        read(tmp_path / "a.csv", b"\xff" * 1001)


def test_a_file_that_unpacks_to_far_more_than_its_size_is_refused(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "_ANY_RATIO_BELOW", 10**6)
    padded = workbook(tmp_path / "a.xlsx", data=[("text", "label"), ("a", "b")])
    edit_sheet(padded, b"<sheetData>", b"<sheetData>" + b" " * 10**6)
    nulls, repeats = tmp_path / "nulls.parquet", tmp_path / "repeats.parquet"
    pd.DataFrame({"text": [None] * 10**6, "label": None}).to_parquet(nulls)
    pd.DataFrame({"text": ["a" * 10**4] * 200, "label": "b"}).to_parquet(repeats)
    for path in padded, nulls, repeats:
        with pytest.raises(IsolationError, match="100 times its size"):
            opened(path)
