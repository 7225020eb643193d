"""The graph of an ONNX export: the engine's, with the outputs that ``predict`` has."""

from __future__ import annotations

from torch import Tensor, nn

from avalanche_isolation.engine.graph import RoutedGraph
from avalanche_isolation.learner.answering import Answerer


class AnswerGraph(nn.Module):
    """Gives each sample's task, label and probabilities.

    :param keys: The names of a text model's inputs; none for images.
    :param unknown: Also say which samples are unlike every task.
    :ivar outputs: The name of each output.
    """

    def __init__(self, tasks: Answerer, keys: list[str], unknown: bool):
        super().__init__()
        tasks.check_routes()
        self.keys, self.unknown, self.choice = keys, unknown, tasks.choice
        self.outputs = ["task", "label", "probability", "scores"] + [
            "unknown"
        ] * unknown
        self.graph = RoutedGraph(tasks.predictor, tasks.choice.among, routed=unknown)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        x = dict(zip(self.keys, inputs, strict=True)) if self.keys else inputs[0]
        output, scores, features = self.graph.answer(x)
        answers = self.choice(output, scores)
        if self.unknown:
            return *answers, self.graph.router.familiarity(features).amax(1) < 0
        return answers
