"""The page of ``evaluate``: one HTML file, with its pictures inside it."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from PIL import Image

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import write_text
from avalanche_isolation.benchmarks.sources.images import Format, to_pixels
from avalanche_isolation.benchmarks.sources.source import sorted_classes
from avalanche_isolation.learner.outcomes import AnswerEvaluation, Evaluation

_MOST_ROWS = 30  # A larger confusion matrix does not fit a screen.
_MOST_MISTAKES = 500  # A page of so many pictures still opens at once.
_THUMBNAIL = Format((128, 128), 3, bits=16)


def check_page(path: str | os.PathLike[str] | None) -> None:
    """Refuse a name that is no page's, before anything is measured."""
    if path is not None and Path(path).suffix.lower() not in (".html", ".htm"):
        raise refusal(str(path), "it is no name for a page", "end it in .html")


def _template(name: str) -> Template:
    return Environment(
        loader=PackageLoader("avalanche_isolation.learner"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    ).get_template(name)


def write_answers(
    path: str | os.PathLike[str], title: str, evaluations: Sequence[AnswerEvaluation]
) -> None:
    """Show the scores and the worst answers of tasks that generate."""
    page = _template("answers.html")
    write_text(path, page.render(title=title, evaluations=evaluations))


def write_page(
    path: str | os.PathLike[str],
    title: str,
    evaluations: Sequence[Evaluation],
    audit: bool = False,
) -> None:
    """Show each task's classes, confusion matrix and surest mistakes.

    :param audit: The mistakes are the source's, and not the model's.
    """
    text = _template("evaluation.html").render(
        title=title,
        audit=audit,
        most=_MOST_MISTAKES,
        evaluations=evaluations,
        axes=_axes,
        picture=_picture,
        name=_name,
    )
    write_text(path, text)


def _axes(evaluation: Evaluation) -> tuple[Sequence[str], Sequence[str]]:
    """The worst classes; and those again, with every other answer that they got."""
    rows = sorted_classes(list(evaluation.classes)[:_MOST_ROWS])
    given = {label for truth, label in evaluation.confusion if truth in rows}
    return rows, (*rows, *sorted_classes(given - {*rows}))


def _name(image: Any) -> str:
    return "/".join(image.parts[-2:]) if isinstance(image, Path) else ""


def _picture(image: Any) -> str:
    planes, data = to_pixels(image, _THUMBNAIL).planes, io.BytesIO()
    Image.fromarray(planes.transpose(1, 2, 0)).save(data, "JPEG", quality=85)
    return base64.b64encode(data.getvalue()).decode()
