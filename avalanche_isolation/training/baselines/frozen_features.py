"""What the classifiers on a frozen network's features have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from typing_extensions import Unpack

from avalanche_isolation._errors import refusal
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import guess_head
from avalanche_isolation.subnets.heads import ABSENT
from avalanche_isolation.subnets.modules import in_mode, running_norms
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.training.baselines.base import Baseline, BaselineOptions
from avalanche_isolation.training.stock.experiences import (
    READING_BATCH,
    Samples,
    labels_of,
)


class Statistics(nn.Module):
    """Running sums over features, and the linear classifier that follows from them.

    :param width: The number of features.
    :param classes: The width of the network's head.
    """

    counts: Tensor
    sums: Tensor

    def __init__(self, width: int, classes: int):
        super().__init__()
        self.register_buffer("counts", torch.zeros(classes))
        self.register_buffer("sums", torch.zeros(classes, width))

    def expanded(self, features: Tensor) -> Tensor:
        """The features that the statistics are kept of."""
        return features

    def add(self, features: Tensor, y: Tensor) -> None:
        """Count an experience's expanded features."""
        self.counts.index_add_(0, y, torch.ones_like(y, dtype=self.counts.dtype))
        self.sums.index_add_(0, y, features)

    def classifier(self) -> tuple[Tensor, Tensor]:
        """A weight, with a row for each class, and a bias."""
        raise NotImplementedError


class _OnFeatures(nn.Module):
    def __init__(self, network: nn.Module, path: str, statistics: Statistics):
        super().__init__()
        self.network, self.path, self.statistics = network, path, statistics
        self.solved: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def features(self, x: Inputs) -> Tensor:
        seen: list[Tensor] = []
        head = self.network.get_submodule(self.path)
        with (
            head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
            in_mode(list(self.network.modules()), False),
        ):
            batches.call(self.network, x)
        return self.statistics.expanded(seen[-1].flatten(1).float())

    def forward(self, x: Inputs) -> Any:
        if self.training:  # Only the first task's adaptation trains.
            with in_mode(list(running_norms(self.network)), False):
                return batches.call(self.network, x)
        self.solved = self.solved or self.statistics.classifier()
        scores = nn.functional.linear(self.features(x), *self.solved)
        return scores.masked_fill(self.statistics.counts == 0, ABSENT)


class OnFrozenFeatures(Baseline):
    """Adds each experience to statistics of what the network's head receives.

    All experiences share one label space, and the head must have an output for each
    class of the stream.

    :param adapt: Fine-tune the network on the first experience, for ``train_epochs``.
        BatchNorm keeps its pretrained statistics, which later experiences need.
    """

    def __init__(self, *, adapt: bool = False, **options: Unpack[BaselineOptions]):
        super().__init__(**options)
        self.adapt = adapt

    def _model_for(self, network: nn.Module) -> nn.Module:
        path = guess_head(network, self._head_paths).paths[0]
        if not isinstance(layer := network.get_submodule(path), nn.Linear):
            raise refusal(path, "it is no linear layer", "name the head with head=")
        statistics = self._statistics(layer.in_features, layer.out_features)
        return _OnFeatures(network, path, statistics)

    def _statistics(self, width: int, classes: int) -> Statistics:
        raise NotImplementedError

    def _train_exp(
        self, experience: Any, eval_streams: Any = None, **kwargs: Any
    ) -> None:
        if labels_of(experience) != [0]:
            name = type(self).__name__
            reason = f"{name} has one label space, and this has task labels"
            raise refusal("experience", reason, 'use scenario="class" or "domain"')
        adapts = self.adapt and not self.model.statistics.counts.any()
        if adapts:
            SupervisedTemplate._train_exp(self, experience, eval_streams, **kwargs)
        self.dataloader = ()  # So nothing measures BatchNorm on later experiences.
        with seeded("features"):
            data = experience.dataset.eval()
            samples = Samples(data, READING_BATCH, self.objective, self.device)
            rows = [(self.model.features(x), y) for x, y in samples()]
        features, y = map(torch.cat, zip(*rows, strict=True))
        if int(y.max()) >= len(self.model.statistics.counts):
            reason = f"it has no output for the class {int(y.max())}"
            raise refusal("head", reason, "build it with an output for every class")
        self.model.statistics.add(features, y)
        self.model.solved = None

    def _load_extra_state(self, tensors: Mapping[str, Tensor]) -> None:
        self.model.solved = None  # An evaluation before the restore has solved it.
