"""Writing tasks as ONNX, with all that ONNX Runtime alone needs to use them."""

from __future__ import annotations

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import replace_file, staging_folder, write_text
from avalanche_isolation.engine.graph import RoutedGraph
from avalanche_isolation.learner.folder.tasks import NamedTasks
from avalanche_isolation.learner.predict.classifier import Classifier
from avalanche_isolation.learner.predict.inputs import Item

FORMAT, VERSION = "avalanche_isolation ONNX description", 2

_TOLERANCE = 0.01  # Of a probability. Another order of sums moves it by about 1e-5.
_INSTEAD = "upgrade torch and onnxscript, or export one task as an ordinary model"


class _AnswerGraph(nn.Module):
    """The engine's graph, which gives each sample's task, label and probabilities.

    :param keys: The names of a text model's inputs; none for images.
    :param unknown: Also say which samples are unlike every task.
    """

    def __init__(self, tasks: NamedTasks, keys: list[str], unknown: bool):
        super().__init__()
        self.keys, self.unknown, self.choice = keys, unknown, tasks.choice
        self.outputs = ["task", "label", "probability", "scores"]
        self.outputs += ["unknown"] if unknown else []
        # It cannot be named `graph`, an attribute that PyTorch's exporter replaces.
        self.routed = RoutedGraph(tasks.predictor, tasks.choice.among, routed=unknown)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        x = dict(zip(self.keys, inputs, strict=True)) if self.keys else inputs[0]
        output, scores, features = self.routed.answer(x)
        answers = self.choice(output, scores)
        if self.unknown:
            each = self.routed.router.familiarity(features)
            return *answers, self.choice.familiarity(each, answers[0]) < 0
        return answers


def export_onnx(classifier: Classifier, path: Path, unknown: bool) -> list[Path]:
    """Write ``NAME.onnx``, ``NAME.json`` and any tokenizer, once the graph is checked.

    :param unknown: Give the graph that output, if the model's router can tell.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        remedy = 'run pip install "avalanche_isolation[onnx]"'
        raise refusal("export", "it needs onnx, onnxruntime and onnxscript", remedy)
    described = path.with_suffix(".json")
    if described.exists() and FORMAT.encode() not in described.read_bytes()[:200]:
        reason = "the class names would replace this file, which no export wrote"
        raise refusal(str(described), reason, "give the ONNX file another name")
    tasks, example = classifier.tasks, _probe(classifier, 2)
    tasks.check_routes()
    keys = list(example) if classifier.tokenizer is not None else []
    graph = _AnswerGraph(tasks, keys, unknown and tasks.knows_unknown).eval()
    content: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "inputs": list(example),
        "outputs": graph.outputs,
        "preprocessing": dict(classifier.manifest.preprocessing),
        "tasks": tasks.names,
        "labels": [[c.get(i) for i in range(max(c) + 1)] for c in tasks.classes],
    }
    with staging_folder(path.parent) as folder:
        _write_graph(graph, example, folder / path.name)
        _check(classifier, folder / path.name)
        if classifier.tokenizer is not None:
            name = content["preprocessing"]["tokenizer"] = f"{path.stem}.tokenizer.json"
            _write_tokenizer(classifier, folder / name)
        text = json.dumps(content, indent=1, ensure_ascii=False)
        write_text(folder / described.name, text + "\n")
        names = sorted(os.listdir(folder), key=lambda name: (name == path.name, name))
        for name in names:
            replace_file(folder / name, path.with_name(name))
    return [path.with_name(name) for name in reversed(names)]


def _probe(classifier: Classifier, count: int) -> dict[str, Tensor]:
    """A batch of made-up inputs, by their names in the graph."""
    values: list[Any] = [" ".join(["one"] * (count + 2 * i)) for i in range(count)]
    if classifier.tokenizer is None:
        values = list(np.random.RandomState(0).randint(0, 256, (count, 8, 8, 3), "u1"))
    x = classifier.prepare([Item("", value) for value in values]).x
    return x if isinstance(x, dict) else {"pixel_values": x}


def _write_graph(graph: _AnswerGraph, example: dict[str, Tensor], path: Path) -> None:
    from onnx_ir.passes.common import DeduplicateHashedInitializersPass

    axes = {0: "batch", 1: "tokens"} if graph.keys else {0: "batch"}
    inputs = tuple(example.values())
    with torch.no_grad(), _quiet():
        graph(*inputs)  # It builds what it needs on the first call.
        try:
            program: Any = torch.onnx.export(
                graph,
                inputs,
                input_names=list(example),
                output_names=graph.outputs,
                dynamic_shapes=(tuple(axes for _ in inputs),),
                dynamo=True,
                verbose=False,
            )
        except Exception as error:  # A backbone may use any operation.
            cause = " ".join(str(error.__cause__ or error).split())
            reason = f"PyTorch cannot write this model as ONNX ({cause:.300})"
            raise refusal("export", reason, _INSTEAD) from error
    DeduplicateHashedInitializersPass()(program.model)  # What tasks share is kept once.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    program.save(path)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _check(classifier: Classifier, path: Path) -> None:
    """Compare ONNX Runtime with ``predict``, on a batch of another shape."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    x = _probe(classifier, 3)
    feed = {each.name: x[each.name].numpy() for each in session.get_inputs()}
    (found,) = session.run(["probability"], feed)
    predictor, choice = classifier.tasks.predictor, classifier.tasks.choice
    expected = predictor.predict(x.get("pixel_values", x), choice).probabilities.numpy()
    if not np.allclose(found, expected, atol=_TOLERANCE):
        reason = f"ONNX Runtime gives the probabilities {found}, and PyTorch {expected}"
        raise refusal("export", reason, _INSTEAD)


def _write_tokenizer(classifier: Classifier, path: Path) -> None:
    """Write the tokenizer for the ``tokenizers`` library, set to cut and to pad."""
    own = classifier.tokenizer
    if not hasattr(own, "backend_tokenizer"):
        reason = "its tokenizer cannot be written as one file"
        raise refusal("export", reason, "export one task as an ordinary model")
    copy = type(own.backend_tokenizer).from_str(own.backend_tokenizer.to_str())
    length = classifier.manifest.preprocessing["max_length"]
    copy.enable_truncation(length, direction=own.truncation_side)
    copy.enable_padding(
        direction=own.padding_side, pad_id=own.pad_token_id, pad_token=own.pad_token
    )
    write_text(path, copy.to_str())
