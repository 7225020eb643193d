"""Writing one task of a language model for transformers, or for PEFT."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from avalanche_isolation._errors import refusal
from avalanche_isolation.learner.predict.classifier import Classifier
from avalanche_isolation.models.sequences.export import export_task


def export_generator(generator: Classifier, path: Path, adapter: bool) -> list[Path]:
    """Write the generator's only task into a new folder."""
    if path.suffix.lower() == ".onnx":
        reason = "one graph cannot route and generate"
        raise refusal("export", reason, "give a new folder, and pass task=")
    if len(generator.tasks.names) > 1:
        raise refusal("export", "an ordinary model holds one task", "pass task=")
    rules = generator.manifest.preprocessing
    store = replace(generator.tasks.predictor.store, preprocessing=rules)
    export_task(store, 0, path, generator.tokenizer, adapter)
    return sorted(file for file in path.rglob("*") if file.is_file())
