"""What ``inspect`` says of a model folder. It needs no PyTorch."""

from __future__ import annotations

from avalanche_isolation._text_table import one_line, text_table
from avalanche_isolation.learner.folder import ModelFolder
from avalanche_isolation.learner.manifest import Manifest

_NAMED_CLASSES = 6


def describe(folder: ModelFolder, manifest: Manifest) -> str:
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
        own = folder.size(*manifest.weight_files(name))
        samples = sum(part.samples or 0 for part in parts)
        rows.append(
            [
                name,
                str(len(parts)),
                f"{samples:,}" if samples else "",
                "" if accuracy is None else f"{accuracy:.1%}",
                "shared" if manifest.network else f"{own:,}",
                f"{len(classes)}: {', '.join(classes[:_NAMED_CLASSES])}{more}",
            ]
        )
    return "\n".join(
        [
            one_line(f"{manifest.method} on {manifest.base}, for {inputs}"),
            f"{len(manifest.tasks)} task(s), {folder.size(*manifest.paths()):,} bytes",
            *(text_table(rows) if manifest.tasks else ()),
        ]
    )
