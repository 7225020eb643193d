"""One self-contained HTML page of results, and its tables and figures as files."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from jinja2 import Environment, PackageLoader, StrictUndefined

from avalanche_isolation._files import atomic_path, write_text
from avalanche_isolation.experiments.protocol.cells import slug
from avalanche_isolation.experiments.reporting import figures, spreadsheets, tables
from avalanche_isolation.experiments.reporting.summary import (
    Difference,
    Summary,
    paired_differences,
    summarise,
)
from avalanche_isolation.experiments.reporting.table import Table, latex_document
from avalanche_isolation.experiments.results import Run, Study

# Vector text that publishers accept, and equal bytes for equal results.
_SAVING: Any = {"pdf.fonttype": 42, "svg.hashsalt": "avalanche-isolation"}
_PIXELS_AN_INCH = 135  # The widest figure then fills the page.


def write_report(
    studies: dict[str, Study], runs: Sequence[Run], reference: str | None, out: Path
) -> Path:
    """Write ``report.html``, ``tables/`` and ``figures/`` in ``out``.

    :param reference: The method that the others are compared with. By default it is
        the protocol's, or else ``independent``, or else the first.
    """
    summaries = summarise(runs)
    if reference is not None:
        paired_differences(summaries, reference)  # Refuses an unknown label.
    page = _Page(out, len(studies) > 1)
    sections = [
        page.study(name, study, [s for s in summaries if s.study == name], reference)
        for name, study in studies.items()
    ]
    files = {
        "results.md": "\n".join(table.markdown() for table in page.tables),
        "results.tex": latex_document(page.tables),
        "summary.csv": spreadsheets.summary_csv(summaries),
        "differences.csv": spreadsheets.differences_csv(page.differences),
    }
    for name, text in files.items():
        write_text(out / "tables" / name, text)
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("report.html").render(
        title=sections[0]["title"] if len(sections) == 1 else "Results",
        sections=sections,
        files={name: text for name, text in files.items() if text},
        provenance=tables.provenance_tables([run.result for run in runs]),
    )
    write_text(out / "report.html", html)
    return out / "report.html"


class _Page:
    """Makes the template's sections, and gathers their tables for the files."""

    def __init__(self, out: Path, name_studies: bool):
        self.out, self.name_studies = out, name_studies
        self.tables: list[Table] = []
        self.differences: list[Difference] = []
        self._names: set[str] = set()

    def study(
        self, name: str, study: Study, summaries: list[Summary], reference: str | None
    ) -> dict[str, Any]:
        done = {summary.group.title: len(summary.results) for summary in summaries}
        missing = [g.title for g in study.groups if done.get(g.title) != len(g.cells)]
        preferred = [reference, study.reference, "independent"]
        across = tables.across_streams(summaries, self.name_studies)
        self.tables += across
        return {
            "across": across,
            "name": name,
            "title": study.title,
            "missing": missing,
            "settings": [
                self._setting(methods, preferred)
                for methods in tables.by_setting(summaries)
            ],
            "sweeps": self._save(figures.sweep_figures(summaries)),
        }

    def _setting(
        self, summaries: list[Summary], preferred: list[Any]
    ) -> dict[str, Any]:
        labels = [summary.group.method for summary in summaries]
        reference = next(label for label in [*preferred, *labels] if label in labels)
        differences = paired_differences(summaries, reference)
        shown = tables.setting_tables(summaries, differences, self.name_studies)
        self.tables += shown
        self.differences += differences
        where = summaries[0].setting[not self.name_studies :]
        methods = {
            s.group.method: (
                s.first.cell.seed,
                self._save(figures.method_figures(s), *where, s.group.method),
            )
            for s in summaries
        }
        return {
            "title": shown[0].title,
            "first": summaries[0].first,
            "tables": shown,
            "figures": self._save(
                figures.comparison_figures(summaries, differences), *where
            ),
            "methods": {label: pair for label, pair in methods.items() if pair[1]},
            "common": _common_settings(summaries),
            "options": tables.options_table(summaries),
            "warnings": dict.fromkeys(
                f"{s.group.method}: {text}" for s in summaries for text in s.warnings
            ),
        }

    def _save(self, drawn: Iterable[figures.Captioned], *where: str) -> list[Any]:
        """Write each figure as a PDF, and return it as an SVG for the page."""
        saved = []
        for name, caption, figure in drawn:
            stem = "_".join(map(slug, [*where, name]))
            while stem in self._names:
                stem += "+"
            self._names.add(stem)
            svg = io.BytesIO()
            with mpl.rc_context(_SAVING):
                figure.savefig(svg, format="svg", metadata={"Date": None})
                figure.set_layout_engine("none")
                with atomic_path(self.out / "figures" / f"{stem}.pdf") as temporary:
                    undated = {"CreationDate": None}
                    figure.savefig(temporary, format="pdf", metadata=undated)
            saved.append(
                {
                    "file": f"figures/{stem}.pdf",
                    "caption": caption,
                    "width": round(_PIXELS_AN_INCH * figure.get_figwidth()),
                    "svg": base64.b64encode(svg.getvalue()).decode(),
                }
            )
        return saved


def _common_settings(summaries: Sequence[Summary]) -> dict[str, Any]:
    """The settings that all methods share, without those that are switched off."""
    every = [
        s.first.cell.settings.model_dump(exclude={"validation"}) for s in summaries
    ]
    return {k: v for k, v in every[0].items() if v and all(e[k] == v for e in every)}
