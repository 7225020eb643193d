"""A table of text, for a terminal, Markdown, LaTeX and the report. Names stay text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from avalanche_isolation._files import readable
from avalanche_isolation._text_table import one_line, text_table

_ASCII = str.maketrans(
    {"\N{MINUS SIGN}": "-", "±": "+/-", "†": "*", "²": "2", "─": "-"}
)
_LATEX = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "²": "$^2$",
    "†": r"$^\dagger$",
    "\N{MINUS SIGN}": "$-$",
}


@dataclass(frozen=True)
class Table:
    """Rows of text under a heading. The first column names the row.

    :param label: A name for cross-references, of letters, digits, ``-`` and ``:``.
    :param best: The row and column of each best score.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    label: str = ""
    best: tuple[tuple[int, int], ...] = ()

    def markdown(self) -> str:
        """Return a GitHub table."""

        def text(value: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", one_line(value))

        rule = ["---", *["---:"] * (len(self.header) - 1)]
        head, *body = ([text(v) for v in row] for row in [self.header, *self.rows])
        lines = "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *body])
        parts = [f"**{text(self.title)}**", lines, text(self.note)]
        return "\n\n".join(filter(None, parts)) + "\n"

    def latex(self, label: str) -> str:
        """Return a ``table`` environment, which shrinks to the width of the text."""

        def text(value: str) -> str:
            return "".join(_LATEX.get(sign, sign) for sign in one_line(value))

        header, *rows = ([text(v) for v in row] for row in [self.header, *self.rows])
        for row, column in self.best:
            rows[row][column] = rf"\textbf{{{rows[row][column]}}}"
        head, *body = (" & ".join(row) + r" \\" for row in [header, *rows])
        bold = " The best mean is in bold." * bool(self.best)
        caption = text(f"{self.title}. {self.note}".strip() + bold)
        lines = [
            *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"),
            rf"\label{{tab:{label}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
            *(r"\end{tabular}}", r"\end{table}"),
        ]
        return "\n".join(lines) + "\n"

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        """Draw it in parts if it is wider than the terminal, to fold no number."""

        def text(value: str) -> str:
            signs = _ASCII if options.ascii_only else {}
            return readable(one_line(value).translate(signs), options.encoding)

        def lines(columns: list[int]) -> list[str]:
            rows = (
                [text(row[i]) for i in columns] for row in [self.header, *self.rows]
            )
            head, *body = text_table(rows, right=range(1, len(columns)))
            return [head, text("─") * cell_len(head), *body]

        parts = [[0, 1]]
        for column in range(2, len(self.header)):
            if cell_len(lines([*parts[-1], column])[0]) > options.max_width:
                parts.append([0])
            parts[-1].append(column)
        yield Text(f"\n{text(self.title)}", style="bold")
        yield Text("\n\n".join("\n".join(lines(part)) for part in parts))
        yield Text(text(self.note))


def latex_document(tables: Iterable[Table]) -> str:
    """Return the tables as a part of a LaTeX document, with distinct labels."""
    parts, seen = [r"% Needs \usepackage{booktabs,graphicx}"], Counter[str]()
    for table in tables:
        seen[name := table.label] += 1
        parts.append(table.latex(name if seen[name] == 1 else f"{name}:{seen[name]}"))
    return "\n".join(parts)
