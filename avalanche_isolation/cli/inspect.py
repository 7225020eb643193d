"""The ``inspect`` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from avalanche_isolation._files import user_path
from avalanche_isolation._text_table import one_line, text_table
from avalanche_isolation.cli.output import say

if TYPE_CHECKING:
    from avalanche_isolation.learner.folder.manifest import Manifest
    from avalanche_isolation.learner.folder.model_folder import ModelFolder

_NAMED_CLASSES = 6  # As many as fit a terminal's line.


def inspect(
    file: Annotated[
        Path, typer.Argument(help="A model folder, or a saved model or strategy.")
    ],
) -> None:
    """Show a model folder's tasks, or a saved model's tasks, capacity and reuse."""
    if user_path(file).is_dir():
        from avalanche_isolation.learner.folder.model_folder import ModelFolder

        folder = ModelFolder(file)
        say(folder.read(lambda manifest: _describe(folder, manifest)))
    else:
        from avalanche_isolation.engine.state import read_usage

        say(str(read_usage(user_path(file))))


def _describe(folder: "ModelFolder", manifest: "Manifest") -> str:
    """The base, the inputs, and a row for each task."""
    given = manifest.preprocessing
    if manifest.base.modality == "text":
        inputs = f"texts of up to {given['max_length']} tokens"
    else:
        size = given["image_size"]
        height, width = (size, size) if isinstance(size, int) else size
        inputs = f"images at {height}x{width}"
    rows = [["task", "parts", "samples", "held out", "bytes", "classes"]]
    for name, parts in manifest.tasks.items():
        classes, accuracy = list(manifest.classes(name).values()), parts[-1].accuracy
        more = ", ..." if classes[_NAMED_CLASSES:] else ""
        own = folder.size(*manifest.task_files(name), *manifest.memory_files(name))
        samples = sum(part.samples or 0 for part in parts)
        rows.append(
            [
                name,
                str(len(parts)),
                f"{samples:,}" if samples else "",
                "" if accuracy is None else f"{accuracy:.1%}",
                "shared" if manifest.network else f"{own:,}",
                f"{len(classes)}: {', '.join(classes[:_NAMED_CLASSES])}{more}"
                if classes
                else "none: it generates, and is scored by ROUGE-L",
            ]
        )
    return "\n".join(
        [
            one_line(f"{manifest.method} on {manifest.base}, for {inputs}"),
            f"{len(manifest.tasks)} task(s), {folder.size(*manifest.paths()):,} bytes",
            *(text_table(rows) if manifest.tasks else ()),
        ]
    )
