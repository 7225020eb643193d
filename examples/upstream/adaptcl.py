"""AdaptCL: one network for a stream of domains, by trainable pruning thresholds.

Zhao, Saxena and Cao, "AdaptCL: Adaptive Continual Learning for Tackling Heterogeneity
in Sequential Datasets". Constants that are marked "ours" serve the default schedule,
which takes the place of the paper's sparsity loss.
"""

from typing import Dict, Optional, Sequence

import torch
from avalanche.benchmarks import OnlineCLExperience
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier, MultiTaskModule
from avalanche.training.plugins import EarlyStoppingPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

PRUNED_LAYERS = (nn.Linear, _ConvNd, nn.RNNBase, nn.MultiheadAttention)
FIRST_DIVISOR = 3  # Ours: with it, 2 / (n + 2) of the weights are free after n domains.
RISES_FROM, RISES_UNTIL = 0.125, 0.8  # Ours: parts of a domain's training time.
INTERVAL = 8  # Ours: the steps between two rises.
SLOW = 0.1  # Ours: at the full learning rate, a threshold outruns its row's weights.
# Alpha times the samples of all epochs. The paper's examples, under SGD, have 3 to 14.
SGD_ALPHA, ADAPTIVE_ALPHA = 10, 60


def surrogate_slope(x: Tensor) -> Tensor:
    """What stands in for the derivative of the unit step (the paper's equation 4)."""
    return (2 - 4 * x.abs()).clamp(min=0.4) * (x.abs() <= 1)


class PrunedWeight:
    """One weight tensor, as ``frozen + candidates * mask``.

    :ivar free: The entries that no finished domain has kept.
    :ivar frozen: The values of the others, and 0 in the free entries.
    :ivar candidates: What the domain in training has learned, pruned or not.
    :ivar thresholds: One for each output row.
    """

    def __init__(self, weight: Tensor):
        self.free = torch.ones_like(weight, dtype=torch.bool)
        self.frozen = torch.zeros_like(weight)

    def start(self, candidates: Tensor, share: float) -> None:
        """Begin a domain that is to keep ``share`` of the free entries."""
        self.candidates = candidates
        rows = (len(candidates),) + (1,) * (candidates.dim() - 1)
        self.thresholds = candidates.new_zeros(rows)
        self.available = int(self.free.sum())
        self.target = min(max(round(share * self.available), 1), self.available)
        # A sum below 1 would make the loss on the candidates too steep for SGD.
        squares = float(self.frozen.square().sum())
        self.decay = 0.0 if self.free.all() else 2 / max(squares, 1)

    def margin(self) -> Tensor:
        """How far each candidate's magnitude is above its row's threshold."""
        return self.candidates.abs() - self.thresholds

    def mask(self) -> Tensor:
        """The free entries that are kept at present (equation 3)."""
        return self.free & (self.margin() >= 0)

    def value(self) -> Tensor:
        """The tensor that the layer computes with."""
        return torch.where(self.mask(), self.candidates, self.frozen)

    def backward(self, gradient: Tensor, alpha: Optional[float]) -> Tensor:
        """Set the thresholds' gradient, and return that of the candidates.

        :param gradient: That of the task's loss, with respect to :meth:`value`.
        """
        by_margin = gradient * self.candidates * surrogate_slope(self.margin())
        by_margin *= self.free
        self.thresholds.grad = -by_margin.sum_to_size(self.thresholds.shape)
        if alpha is None:  # Pruned candidates learn too, and so may return.
            direct = (gradient + self.decay * self.candidates) * self.free
        else:
            direct = gradient * self.mask()
            self.thresholds.grad -= alpha * (-self.thresholds).exp()
        return direct + by_margin * self.candidates.sign()

    def raise_thresholds(self, progress: float) -> None:
        """Move all rows alike, to keep a number that falls cubically to the target."""
        if self.available:
            time = max(progress - RISES_FROM, 0) / (RISES_UNTIL - RISES_FROM)
            spare = (self.available - self.target) * (1 - min(time, 1)) ** 3
            margins = self.margin()[self.free]
            pruned = self.available - round(self.target + spare)
            self.thresholds += margins.kthvalue(pruned + 1).values

    def best(self) -> Tensor:
        """Exactly the target's number of free entries, by their margins."""
        margins = self.margin().masked_fill(~self.free, -float("inf")).flatten()
        kept = torch.zeros_like(margins, dtype=torch.bool)
        kept[margins.sort(descending=True, stable=True).indices[: self.target]] = True
        return kept.view(self.free.shape)

    def freeze(self, kept: Tensor) -> None:
        """End the domain (equation 7)."""
        self.frozen = torch.where(kept, self.candidates, self.frozen)
        self.free = self.free & ~kept


class AdaptCLPlugin(SupervisedPlugin):
    """:class:`AdaptCL` as a plugin. Put it after your own plugins.

    The model stays a plain module. Outside the optimizer's step, its weights are the
    pruned ones, so it can be evaluated or saved at any time.

    :param alpha: See :class:`AdaptCL`.
    :ivar weights: A :class:`PrunedWeight` for each pruned parameter, by its name.
    """

    def __init__(self, *, alpha: Optional[float] = None):
        super().__init__()
        if alpha is not None and not 0 <= alpha < float("inf"):
            raise ValueError(f"alpha is {alpha}. Give None or a number of at least 0.")
        self.alpha = alpha
        self.weights: Dict[str, PrunedWeight] = {}
        self.domains = 0  # The finished ones.
        self._shapes: Dict[str, torch.Size] = {}

    def before_train_dataset_adaptation(self, strategy, **kwargs):
        if isinstance(strategy.experience, OnlineCLExperience):
            raise ValueError(
                "AdaptCL prunes once for each experience, which an online stream would "
                "soon exhaust. Give each domain one experience."
            )
        if any(isinstance(p, EarlyStoppingPlugin) for p in strategy.plugins):
            raise ValueError(
                "EarlyStoppingPlugin would load weights that are not yet pruned. "
                "Remove it, and set train_epochs."
            )
        if self.domains and not any(w.free.any() for w in self.weights.values()):
            raise ValueError(
                "No weights are free. Start again with a wider network, or with a "
                "higher alpha."
            )

    @torch.no_grad()
    def before_training_exp(self, strategy, **kwargs):
        self._parameters = _outside_dynamic_heads(strategy.model)
        shapes = {name: p.shape for name, p in self._parameters.items()}
        if not self.domains:
            names = _prunable(strategy.model, self._parameters)
            self.weights = {n: PrunedWeight(self._parameters[n]) for n in names}
            self._shapes = shapes
        elif shapes != self._shapes:
            raise ValueError(
                "The network has changed since the first domain. Let only "
                "IncrementalClassifier and MultiHeadClassifier grow."
            )
        for name, weight in self.weights.items():
            # From 0, a later domain starts with the function of the earlier ones.
            start = torch.zeros_like if self.domains else torch.clone
            share = 1 / (self.domains + FIRST_DIVISOR)
            weight.start(start(self._parameters[name]), share)
            self._parameters[name].copy_(weight.value())
        strategy.optimizer.state.clear()
        group = dict(strategy.optimizer.param_groups[0], weight_decay=0.0)
        group["params"] = [weight.thresholds for weight in self.weights.values()]
        self._optimizer = type(strategy.optimizer)([group], lr=group["lr"])
        self._sgd = type(self._optimizer) is torch.optim.SGD
        self._alpha = self.alpha
        heads = any(isinstance(m, MultiTaskModule) for m in strategy.model.modules())
        if self.alpha is None and heads:
            samples = len(strategy.experience.dataset) * strategy.train_epochs
            self._alpha = (SGD_ALPHA if self._sgd else ADAPTIVE_ALPHA) / samples

    def before_training_iteration(self, strategy, **kwargs):
        for module in strategy.model.modules():
            if self.domains and getattr(module, "track_running_stats", False):
                module.eval()

    @torch.no_grad()
    def before_update(self, strategy, **kwargs):
        """Step the thresholds, and hand the candidates to the strategy's optimizer."""
        for name, parameter in self._parameters.items():
            if name in self.weights:
                if parameter.grad is not None:
                    gradient = self.weights[name].backward(parameter.grad, self._alpha)
                    parameter.grad.copy_(gradient)
                parameter.copy_(self.weights[name].candidates)
            elif self.domains:
                parameter.grad = None  # So neither momentum nor decay moves it.
        as_in_paper = self._alpha is not None and self._sgd
        lr = strategy.optimizer.param_groups[0]["lr"]
        self._optimizer.param_groups[0]["lr"] = lr if as_in_paper else SLOW * lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        step = strategy.clock.train_exp_iterations
        if self._alpha is None and step % INTERVAL == 0:
            progress = (step + 1) / (strategy.train_epochs * len(strategy.dataloader))
            for weight in self.weights.values():
                weight.raise_thresholds(progress)

    @torch.no_grad()
    def after_update(self, strategy, **kwargs):
        """Take the candidates back, and leave the pruned weights in the model."""
        for name, weight in self.weights.items():
            weight.candidates.copy_(self._parameters[name])
            self._parameters[name].copy_(weight.value())

    @torch.no_grad()
    def after_training_exp(self, strategy, **kwargs):
        finite = all(w.margin().isfinite().all() for w in self.weights.values())
        for name, weight in self.weights.items():
            if finite:
                weight.freeze(weight.best() if self._alpha is None else weight.mask())
            self._parameters[name].copy_(weight.frozen)
        if not finite:
            again = "train this domain again" if self.domains else "build a new model"
            raise ValueError(
                f"Weights became NaN or infinite. Lower the learning rate, and {again}."
            )
        self.domains += 1


def _outside_dynamic_heads(model: nn.Module) -> Dict[str, nn.Parameter]:
    # A MultiHeadClassifier keeps its parameters in IncrementalClassifiers.
    heads = [m for m in model.modules() if isinstance(m, IncrementalClassifier)]
    theirs = {id(parameter) for head in heads for parameter in head.parameters()}
    parameters = {n: p for n, p in model.named_parameters() if id(p) not in theirs}
    for name, parameter in parameters.items():
        computed = name.endswith(("weight_v", "_orig")) or "parametrizations" in name
        if computed or nn.parameter.is_lazy(parameter):
            raise ValueError(
                f"AdaptCL cannot mask {name}, which is lazy or reparametrised. Run a "
                "batch through a lazy layer, and remove weight or spectral norm."
            )
    return parameters


def _prunable(model: nn.Module, parameters: Dict[str, nn.Parameter]) -> Sequence[str]:
    names = [
        name
        for name, parameter in parameters.items()
        if isinstance(model.get_submodule(name.rpartition(".")[0]), PRUNED_LAYERS)
        and parameter.dim() > 1
        and parameter.requires_grad
    ]
    if not names:
        raise ValueError(
            "AdaptCL has no weights to prune. Give it a network with a trainable "
            "linear, convolutional or recurrent layer outside its dynamic head."
        )
    return names


class AdaptCL(SupervisedTemplate):
    r"""Each domain trains the free weights, and freezes those above its thresholds.

    A free weight is kept while :math:`|W| \ge t`, for a trainable :math:`t` of its
    output row. Every domain sees all frozen weights, so no task label is needed, and
    later weights change earlier outputs. Biases, norms and embeddings freeze after the
    first domain. Dynamic classifiers are not pruned, and train as they usually do.

    Under the paper's loss, the first domain tends to keep nearly all weights. So by
    default we depart twice. The thresholds are raised until domain :math:`i`, counted
    from 0, keeps :math:`1 / (i + 3)` of each layer's free weights. And the loss gains
    each layer's sum of squares of new weights, over that of its frozen ones, so that
    earlier domains lose less. Under that schedule a multi-head model can lose most of
    its first task. So it gets the paper's loss, with an ``alpha`` of 10 over the
    samples of all epochs, or of 60 over them under any optimizer but SGD.

    :param alpha: A number gives the paper's method instead, whose loss gains
        :math:`\alpha \sum e^{-t}`.
    :param base_kwargs: The other arguments of :class:`SupervisedTemplate`.
    :ivar adaptcl: The plugin, which holds the masks and thresholds.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        alpha: Optional[float] = None,
        plugins: Optional[Sequence[SupervisedPlugin]] = None,
        **base_kwargs,
    ):
        self.adaptcl = AdaptCLPlugin(alpha=alpha)
        super().__init__(
            model=model,
            optimizer=optimizer,
            plugins=[*(plugins or ()), self.adaptcl],
            **base_kwargs,
        )


__all__ = ["AdaptCL", "AdaptCLPlugin"]
