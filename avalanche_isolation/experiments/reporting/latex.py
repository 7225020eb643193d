"""Tables of results for LaTeX, with labels and the best scores in bold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from avalanche_isolation._text_table import one_line
from avalanche_isolation.experiments.protocol.cells import slug
from avalanche_isolation.experiments.reporting.tables import Table

_SIGNS = {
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


def document_part(tables: Iterable[Table]) -> str:
    """Return ``table`` environments with distinct labels.

    They need ``booktabs`` and ``graphicx``. A table shrinks to the width of the text.
    """
    seen: Counter[str] = Counter()
    parts = []
    for table in tables:
        name = table.label or slug(table.title)
        seen[name] += 1
        parts.append(_environment(table, name + f":{seen[name]}" * (seen[name] > 1)))
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}", *parts])


def _text(value: str) -> str:
    return "".join(_SIGNS.get(character, character) for character in one_line(value))


def _environment(table: Table, label: str) -> str:
    rows = [list(map(_text, row)) for row in table.rows]
    for row, column in table.best:
        rows[row][column] = rf"\textbf{{{rows[row][column]}}}"
    head, *body = (
        " & ".join(row) + r" \\" for row in [map(_text, table.header), *rows]
    )
    bold = " The best mean is in bold." * bool(table.best)
    caption = _text(f"{table.title}. {table.note}".strip() + bold)
    lines = [
        *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"),
        rf"\label{{tab:{label}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        *(r"\end{tabular}}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"
