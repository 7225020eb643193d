"""Tables that list image files: which column names them, and where the files are."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..._files import user_path
from .headers import USUAL_NAMES
from .listing import IMAGE_SUFFIXES
from .tables import Table

# Where the files are sought, beside the table. "{}" is its name without the suffix.
_FOLDERS = ("", "images/{}", "{}", "{}_images", "images", "Images", "img", "photos")
_LEFT_OFF = ("", ".jpg", ".png", ".jpeg")  # Many tables give a name without its suffix.
_LONGEST_PATH = 4096


def image_columns(table: Table) -> list[str]:
    """List the columns in which most of the first rows name an image file."""

    def name_images_beside(column: str) -> bool:
        names = _first_names(table, column)
        files = filter(os.path.isfile, map(image_finder(table, column), {*names}))
        return 2 * sum(f.suffix.lower() in IMAGE_SUFFIXES for f in files) > len(names)

    suffixed = [c for c in table.columns if mostly_ends_in(table, c, IMAGE_SUFFIXES)]
    return suffixed or list(filter(name_images_beside, filter(None, table.columns)))


def mostly_ends_in(table: Table, column: str, suffixes: tuple[str, ...]) -> bool:
    """Whether most of a column's first cells are names with one of these suffixes."""
    names = _first_names(table, column)
    return 2 * sum(name.casefold().endswith(suffixes) for name in names) > len(names)


def only_image_column(table: Table) -> str | None:
    """The column of image files; of several, the one with a usual name."""
    images = image_columns(table)
    found = [
        name for name in images if name.casefold() in USUAL_NAMES["path"]
    ] or images
    return found[0] if len(found) == 1 else None


def image_finder(table: Table, column: str) -> Callable[[str], Path]:
    """Return what turns a cell of the column into its file.

    One folder and one suffix serve the whole table: those that find the most of its
    first files. So a missing file is never replaced by a namesake from elsewhere.
    """
    names, path = _first_names(table, column), table.path
    folders = [path.parent / folder.format(path.stem) for folder in _FOLDERS]
    finders = [
        partial(_file, folder, suffix)
        for folder in filter(os.path.isdir, folders)
        for suffix in _LEFT_OFF
    ]
    return max(finders, key=lambda find: sum(os.path.isfile(find(n)) for n in names))


def _file(folder: Path, suffix: str, name: str) -> Path:
    name = name.replace("\\", "/") + suffix  # The table may come from Windows.
    return folder / (user_path(name) if name.startswith("~/") else name)


def _first_names(table: Table, column: str) -> list[str]:
    cells = (row[table.columns.index(column)] for row in table.first)
    names = (str(c).strip()[-_LONGEST_PATH:] for c in cells if isinstance(c, str | int))
    return list(filter(None, names))
