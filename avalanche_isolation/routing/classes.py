"""The router of ``router=True``: class statistics in a feature space that is fixed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_isolation._errors import Problem, check_count, raise_any, refusal
from avalanche_isolation.routing import gaussians
from avalanche_isolation.routing.base import (
    Network,
    Reader,
    Reading,
    Route,
    Router,
    features_of,
    finite_scores,
)
from avalanche_isolation.routing.blending import SURE
from avalanche_isolation.routing.cosines import Cosines, UsualCosines, fit_cosines
from avalanche_isolation.routing.features.frozen_base import (
    BaseFeatures,
    base_features,
    find_taps,
)
from avalanche_isolation.routing.features.inputs import ClassFeatures, SummaryFeatures
from avalanche_isolation.routing.features.kinds import InputKind
from avalanche_isolation.routing.moments import Moments
from avalanche_isolation.routing.statistics import InputStatistics, fit_densities
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.modules import clone

_LARGEST_SIZE = 1024  # A route of this size already takes 10 MB.
# By default the size grows with the network's width, the root of its weights: by 16 for
# each 50 of it, up to 256. So a small network gets a cheap router.
_SIZE_STEP, _WIDTH_A_STEP, _LARGEST_USUAL_SIZE = 16, 50, 256
_MOST_USUAL_FILTERS = 64  # On validation images, only more axes gain past this.
_NETWORK_FEATURES_SIZE = 64  # Of a base or a module, where it only sets the axes.
# The small router has no class features but the screen's. On validation data, more axes
# or samples than these gain it under half a point.
_SMALL, _SMALL_SAMPLES = {"size": 0, "axes": 8, "joins": False}, 1024
_HELD_OUT = 5  # One sample in so many sets the temperature and the unknown threshold.
_LEAST_OF_A_CLASS = 3  # The mean of fewer inputs would give them away.
_USUAL_TEMPERATURE = 0.1  # Where no task has the classes or samples to measure one.
_SOFTENING = 0.85  # The subnetworks read the same inputs, so their scores overlap.
# Densities are sure of themselves by hundreds of nats where they are often wrong.
_SCREEN_WEIGHT = 0.02


class _UsersFeatures(nn.Module):
    is_network = True

    def __init__(self, module: nn.Module):
        super().__init__()
        self.frozen = module

    def forward(self, x: Inputs) -> Tensor:
        return self.frozen(x).float().flatten(1)


class _Blocks(nn.Module):
    """The class features, and then those of the screen if there is one.

    :param both: The class features end in the screen's, which know an image's colours.
    """

    def __init__(self, classes: nn.Module | None, screen: nn.Module | None, both: bool):
        super().__init__()
        self.classes, self.screen, self.both = classes, screen, both
        self.is_network = getattr(classes, "is_network", False)

    def forward(self, x: Inputs) -> list[Tensor]:
        blocks = [] if self.screen is None else self.screen(x)
        own = [] if self.classes is None else [self.classes(x)]
        return [torch.cat([*own, *(blocks if self.both else ())], 1), *blocks]


class _ClassReader(Reader):
    features: _Blocks

    def __init__(
        self, features: nn.Module, fits: Sequence[Mapping[str, Any]], joins: bool
    ):
        # Routes that read only the head's input are compared with others on that.
        self.widths = [len(fit["gaussians"]["centre"]) for fit in fits]
        self.fits = [
            gaussians.narrowed(fit["gaussians"], min(self.widths)) for fit in fits
        ]
        logs = sorted(math.log(t) for fit in fits if (t := fit["temperature"]))
        temperature = math.exp(sum(logs) / len(logs)) if logs else _USUAL_TEMPERATURE
        scorer = gaussians.Discriminant(self.fits, _SOFTENING * temperature)
        super().__init__(features, scorer)
        screens = [fit["screen"] for fit in fits]
        self.screen = InputStatistics().scorer(screens) if all(screens) else None
        self.sizes = [len(fit["classes"]) for fit in self.fits]
        if all(fit["has_classes"] for fit in fits):
            self.classes, self.joins = [fit["classes"] for fit in self.fits], joins
        own = self.features.classes
        self.reads_head = isinstance(own, BaseFeatures) and own.taps[-1]["input"]
        self.stored = fits
        self.familiar: list[nn.Module] = []  # Built when they are first asked for.

    def encode(self, x: Inputs) -> tuple[list[Tensor], Tensor | None]:
        if not self.reads_head:
            return super().encode(x)
        features, head_input = self.features.classes.encode(x)  # type: ignore[operator, union-attr]
        return [features], head_input

    def _screened(self, blocks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The screen's scores, and the samples whose task they leave in no doubt."""
        assert self.screen is not None
        scores = _SCREEN_WEIGHT * finite_scores(self.screen(blocks))
        scores = scores - scores.amax(1, keepdim=True).clamp(min=-1e30)
        return scores, (scores > -SURE).sum(1, keepdim=True) == 1

    def _joined(self, scores: Tensor, screen: Any = None, sure: Any = None) -> Reading:
        """The reading for the scores of all classes, and for :meth:`_screened`."""
        split, parts = finite_scores(scores).split(self.sizes, 1), []
        for place, size in enumerate(self.sizes):
            part = split[place]
            if screen is not None:  # Where it is sure, it alone chooses the task.
                within = torch.full_like(part, -math.log(size))
                within = part.clamp(min=-1e30).log_softmax(1) if self.joins else within
                part = screen[:, place, None] + torch.where(sure, within, part)
            parts.append(part)
        tasks = torch.stack([part.logsumexp(1) for part in parts], 1)
        return Reading(tasks, None if self.classes is None else torch.cat(parts, 1))

    def score(self, features: Sequence[Tensor]) -> Reading:
        screened = () if self.screen is None else self._screened(features[1:])
        return self._joined(self.scorer(features[0][:, -min(self.widths) :]), *screened)

    def _read(self, x: Inputs) -> Reading:
        blocks = self.features
        if self.joins or None in (self.screen, blocks.screen, blocks.classes):
            return super()._read(x)
        # Only samples that the cheap screen leaves in doubt pay for class features.
        screen, sure = self._screened(features_of(blocks.screen, x))  # type: ignore[arg-type]
        scores = screen.new_zeros(len(screen), sum(self.sizes))
        if len(rows := (~sure[:, 0]).nonzero()[:, 0]):
            part = batches.select(x, rows.to(batches.main_input(x).device))
            scores[rows] = self.scorer(features_of(blocks, part)[0])
        return self._joined(scores, screen, sure)

    def familiarity(
        self, features: Sequence[Tensor], rate: float | None = None
    ) -> Tensor:
        if not self.familiar:
            with torch.inference_mode(False):
                device = features[0].device
                self.familiar = [_familiarity(fit).to(device) for fit in self.stored]
        pairs = zip(self.familiar, self.widths, strict=True)
        scores = [familiar(features[0][:, -width:], rate) for familiar, width in pairs]
        return finite_scores(torch.stack(scores, 1))


def _familiarity(fit: Mapping[str, Any]) -> nn.Module:
    if "cosines" in fit:
        return Cosines(gaussians.means_of(fit["gaussians"]), fit["cosines"])
    return gaussians.Familiarity(fit["gaussians"], *fit["familiar"])


def _rank(kind: Any) -> int:
    return kind.get("axes", kind["size"] // 2)


def _size_problems(name: str, value: int | None) -> list[Problem]:
    problems = [] if value is None else check_count(name, value, 2)
    if not problems and (value or 0) > _LARGEST_SIZE:
        remedy = f"give at most {_LARGEST_SIZE}"
        problems.append(Problem(name, f"{value} is out of range", remedy))
    return problems


class ClassStatistics(Router):
    """A mean for each class, and a covariance that is pooled over all tasks.

    :param features: Where the statistics are kept. ``"inputs"`` takes fixed features of
        the inputs, and ``"base"`` those of a network that no task changes. ``"auto"``
        takes the base if there is one, and ``"head"`` only its last layer. Your own
        module gets a batch and returns a row
        for each sample; it is copied and never trained.
    :param size: The number of filters for images. By default it grows with the network,
        from 16 to 64.
    :param axes: How many principal axes of its covariance a task stores: by default
        half of ``size``, or else from 8 to 128. Each costs a byte for each feature.
    :param mirror: Average the features of each image and its mirror image. This suits
        photos, and not digits or letters. It doubles the time that the features take.
    :param screen: With features of the inputs, let :class:`InputStatistics` choose the
        task of the samples that it is sure of. That costs up to 100 kB a task.
    :param shrink: Let a network that is trained on images change to a far smaller
        router, if its first two tasks have different labels and look unlike each other.
        A router with ``size``, ``axes`` or ``mirror`` never does.
    """

    _stored_name = "ClassStatistics"

    def __init__(
        self,
        features: str | nn.Module = "auto",
        *,
        size: int | None = None,
        axes: int | None = None,
        mirror: bool = False,
        screen: bool = True,
        shrink: bool = True,
    ):
        problems = _size_problems("size", size) + _size_problems("axes", axes)
        is_module = isinstance(features, nn.Module)
        if not is_module and features not in ("auto", "inputs", "base", "head"):
            remedy = 'give "auto", "inputs", "base", "head" or a module'
            problems.append(Problem("features", f"{features!r:.60} is unknown", remedy))
        raise_any(problems)
        self.module = None if isinstance(features, str) else clone(features).eval()
        self.source = "module" if is_module else features
        self.size, self.axes = size, axes
        self.mirror, self.screen = bool(mirror), bool(screen)
        self.shrink = shrink and not (size or axes or mirror)

    @property
    def name(self) -> str:
        own = "" if self.module is None else f"({type(self.module).__name__})"
        return super().name + own

    def describe(self, x: Inputs, network: Network) -> Any:
        source, kind = self.source, InputKind.of(x, network.structure)
        if source in ("base", "head") and not network.is_base:
            reason = "this method trains the network, so it has no frozen base"
            raise refusal("router", reason, 'use Graft, or features="inputs"')
        reads_base = network.is_base and source in ("auto", "base", "head")
        taps = find_taps(network, x) if reads_base else []
        if source == "head":
            taps = [tap for tap in taps if tap["input"]] or taps
        source = "base" if taps else "module" if source == "module" else "inputs"
        steps = max(round(network.size**0.5 / _WIDTH_A_STEP), 1)
        size = min(_SIZE_STEP * steps, _LARGEST_USUAL_SIZE)
        size = self.size or (size if source == "inputs" else _NETWORK_FEATURES_SIZE)
        image = kind.name == "image"
        if self.mirror and not (image and source == "inputs"):
            reason = "mirror=True needs images, and the fixed features of the inputs"
            raise refusal("router", reason, 'leave it out, or give features="inputs"')
        capped = image and source == "inputs" and not self.size
        return ({"joins": True} if source == "inputs" else {}) | {
            "inputs": kind.to_dict(),
            "source": source,
            "size": min(size, _MOST_USUAL_FILTERS) if capped else size,
            "axes": self.axes or size // 2,
            "mirror": self.mirror,
            "side": min(batches.main_input(x).shape[2:]) if image else 0,
            "screen": self.screen and source == "inputs",
            "taps": taps,
        }

    def accepts(self, kind: Any, x: Inputs) -> bool:
        inputs = InputKind.from_dict(kind["inputs"])
        return kind["source"] != "inputs" or inputs.accepts(x)

    def joins(self, kind: Any) -> bool:
        return kind.get("joins", False)

    def cheaper(self, kind: Any, network: Network) -> Any:
        # Tasks on a frozen base can be merged, so none may choose for the others.
        shrinks = self.shrink and not network.is_base
        return kind | _SMALL if shrinks and kind["side"] and kind["screen"] else None

    def samples(self, kind: Any) -> int:
        return super().samples(kind) if kind["size"] else _SMALL_SAMPLES

    def features(self, kind: Any, network: Network) -> nn.Module:
        inputs, screen = InputKind.from_dict(kind["inputs"]), None
        classes: nn.Module | None = None
        if self.module is not None:
            classes = _UsersFeatures(self.module)
        elif kind["source"] == "base":
            classes = base_features(network, kind["taps"])
        else:
            if kind["size"]:
                mirror = kind.get("mirror", False)
                classes = ClassFeatures(inputs, kind["size"], kind["side"], mirror)
            screen = SummaryFeatures(inputs, kind["side"]) if kind["screen"] else None
        both = classes is None or (self.joins(kind) and inputs.name == "image")
        return _Blocks(classes, screen, both)

    def quick_features(self, kind: Any, network: Network) -> nn.Module:
        """The cheapest of :meth:`features`, in which a change of task still shows."""
        blocks: Any = self.features(kind, network)
        return blocks.screen or blocks

    def fit(self, features: Sequence[Tensor], classes: Tensor | None, kind: Any) -> Any:
        if classes is not None and kind["source"] == "inputs":
            common = classes.bincount()[classes] >= _LEAST_OF_A_CLASS
            if common.any():
                features, classes = (
                    [block[common] for block in features],
                    classes[common],
                )
            else:
                classes = None
        own, rank = features[0], _rank(kind)
        ids = own.new_zeros(len(own), dtype=torch.long) if classes is None else classes
        held = slice(len(own) // _HELD_OUT or None)
        rest = slice(len(own) // _HELD_OUT, None)
        partial = gaussians.fit_gaussians(Moments.of(own[rest], ids[rest]), rank)
        # A class that only held-out samples have would make them all look unknown.
        known = torch.isin(ids[held], torch.tensor(partial["classes"]))
        usual = own[held][known] if known.any() else own[held]
        fit: dict[str, Any] = {
            "gaussians": gaussians.fit_gaussians(Moments.of(own, ids), rank),
            "has_classes": classes is not None,
            "temperature": gaussians.temperature_of(partial, own[held], ids[held]),
            "familiar": gaussians.familiarity_scale(partial, usual),
            "screen": fit_densities(features[1:], classes, small=not kind["size"]),
        }
        if self.joins(kind) and classes is not None:
            said = gaussians.Discriminant([partial])(own[held]).argmax(1)
            wrong = torch.tensor(partial["classes"])[said] != ids[held]
            fit["error"] = float(wrong.float().mean())
        return fit

    @staticmethod
    def reads_head(kind: Any) -> bool:
        """Whether its features are only what the base's head receives.

        :meta private:
        """
        return [tap["input"] for tap in kind["taps"]] == [True]

    @staticmethod
    def temperature(seen: Moments, features: Tensor, classes: Tensor) -> float | None:
        """That of a route from ``seen``, measured on other samples.

        :meta private:
        """
        if not seen.count:
            return None
        fit = gaussians.fit_gaussians(seen, _NETWORK_FEATURES_SIZE // 2)
        return gaussians.temperature_of(fit, features, classes)

    @staticmethod
    def route_of(
        kind: Any, moments: Moments, usual: UsualCosines, temperature: float | None
    ) -> Route:
        """The route of a classifier that grows, from its statistics.

        :meta private:
        """
        blocks = {
            "gaussians": gaussians.fit_gaussians(moments, _rank(kind)),
            "has_classes": True,
            "temperature": temperature,
            "cosines": fit_cosines(moments, usual),
            "screen": [],
        }
        return {"kind": kind, "blocks": blocks}

    def reader(self, routes: Sequence[Route], network: Network) -> Reader:
        kind = max((route["kind"] for route in routes), key=lambda k: len(k["taps"]))
        features = self.features(kind, network)
        fits = [route["blocks"] for route in routes]
        return _ClassReader(features, fits, self.joins(kind))
