"""Turning a cell into a benchmark, a network and a strategy."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from avalanche.models import MultiTaskModule
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avalanche_isolation._errors import (
    Problem,
    check_choice,
    raise_any,
    refusal,
    suggest,
)
from avalanche_isolation._files import user_path
from avalanche_isolation.benchmarks import heterogeneous_benchmark, named_benchmark
from avalanche_isolation.experiments.protocol.catalog import (
    METHODS,
    MODELS,
    Entry,
    pretrained_source,
)
from avalanche_isolation.experiments.protocol.cells import Cell, Component, Settings
from avalanche_isolation.experiments.running.fairness import treat_equally
from avalanche_isolation.experiments.running.import_paths import parameters, resolve
from avalanche_isolation.models import Backbone, CachedFeatures
from avalanche_isolation.models.sequences.networks import language_model, tagger
from avalanche_isolation.routing import ClassStatistics, InputStatistics
from avalanche_isolation.subnets.objectives import as_objective
from avalanche_isolation.training import LinearDecayPlugin
from avalanche_isolation.training.baselines import TaskHeads

_EVAL_BATCH = 250  # Larger is hardly faster, and no score depends on it.
_CACHED = (False, "head", "layers")  # The features that a pretrained model may keep.
# Arguments that a protocol cannot give, by where they come from instead.
_FROM_SETTINGS = {"data_root", "download", "seed", "name"}
_PYTHON_ONLY = {"train_transform", "eval_transform"}
_FROM_STREAM = {"num_classes", "in_channels", "image_size"}
_DATA = {"train_limit", "test_limit", "image_size", "augment"}
_STEPPING = {"precision", "accumulate", "channels_last"}
_FROM_RUNNER = {
    *("model", "optimizer", "criterion", "train_epochs", "train_mb_size"),
    *("eval_mb_size", "device", "plugins", "evaluator", "eval_every", "peval_mode"),
    *("objective", *_STEPPING),
}


@dataclass(frozen=True)
class Site:
    """Where cells run and find their files, which is no part of their identity.

    :param folder: Where a protocol's relative paths start.
    :param trust_remote_code: Run the code that a pretrained model brings along.
    :param save_model: If models are kept, what writes one. It takes the strategy, the
        benchmark, the cell, this site and an empty folder.
    """

    folder: Path = Path()
    data_root: Path | None = None
    download: bool = False
    device: str = "cpu"
    trust_remote_code: bool = False
    save_model: Callable[..., None] | None = None


def open_backbone(model: Component, site: Site) -> Backbone | None:
    """Describe a study's model, if it is a published one or a folder."""
    if not (source := pretrained_source(model.name, site.folder)):
        return None
    raise_any(_unknown(model.options, {"revision", "trust_remote_code", "cached"}))
    options = {"trust_remote_code": site.trust_remote_code, **model.options}
    raise_any(check_choice("cached", options.pop("cached", False), _CACHED))
    return Backbone.open(source, **options)


def data_options(cell: Cell) -> dict[str, Any]:
    """The arguments of a benchmark that follow from a cell's settings and seed."""
    settings = cell.settings
    share = settings.validation if settings.evaluate_on == "validation" else 0.0
    return settings.model_dump(include=_DATA) | {"seed": cell.seed, "validation": share}


def build_benchmark(cell: Cell, site: Site) -> Any:
    """Build a cell's stream, with the inputs prepared for its model."""
    stream, known = cell.stream, set(parameters(heterogeneous_benchmark))
    if "sources" not in stream.options:
        known = {*known, *parameters(named_benchmark)} - {"splits", "**"}
    raise_any(_unknown(stream.options, known - _FROM_SETTINGS - _PYTHON_ONLY))
    options: dict[str, Any] = {"data_root": site.data_root, "download": site.download}
    options |= data_options(cell) | stream.options
    for key in ("backbone", "tokenizer"):
        if isinstance(options.get(key), str):
            options[key] = pretrained_source(options[key], site.folder) or options[key]
    if isinstance(name := options.get("backbone"), str):
        trusted = site.trust_remote_code
        options["backbone"] = Backbone.open(name, trust_remote_code=trusted)
    if backbone := open_backbone(cell.model, site):
        options["backbone"] = backbone
    if "sources" not in options:
        return named_benchmark(stream.name, **options)
    sources = options.pop("sources")
    if not isinstance(sources, list) or not all(isinstance(s, str) for s in sources):
        raise refusal("sources", "it is no list of text", 'write ["first", "second"]')
    paths = [site.folder / user_path(source) for source in sources]
    located = [p if p.exists() else s for p, s in zip(paths, sources, strict=True)]
    return heterogeneous_benchmark(located, **options)


def example_batch(benchmark: Any) -> Any:
    """The inputs of two samples, without augmentation."""
    return benchmark.train_stream[0].dataset.eval().direct.batch([0, 0])[0]


def build_network(model: Component, benchmark: Any, site: Site) -> nn.Module:
    """Build a network for the stream's inputs and its widest label space."""
    classes = benchmark.n_classes
    shape = {"num_classes": classes}
    if "tokenizer" not in benchmark.info.preprocessing:
        channels, height, width = benchmark.info.input_shape
        size = height if height == width else (height, width)
        shape |= {"in_channels": channels, "image_size": size}
    elif model.name in MODELS:
        remedy = "name a pretrained model for text, or your own by its import path"
        raise refusal(model.name, "it is a network for images", remedy)
    if backbone := open_backbone(model, site):
        objective = as_objective(benchmark.info.objective)
        if objective.per_token and model.options.get("cached"):
            reason = f"{benchmark.info.objective} reads every token's features"
            raise refusal("cached", reason, "leave it out")
        if objective.generates:
            return language_model(backbone).network
        if objective.per_token:
            return tagger(backbone, classes).network
        network = backbone.classifier(classes, shape.get("image_size"))
        if not (cached := model.options.get("cached")):
            return network
        x = example_batch(benchmark)
        return CachedFeatures(network, x, earlier_layers=cached == "layers")
    entry = MODELS.get(model.name, Entry(model.name))
    factory = resolve(entry.target, site.folder)
    known = parameters(factory)
    if "**" not in known:
        raise_any(_unknown(model.options, known.keys() - _FROM_STREAM))
    taken = {*known, "num_classes"} if "**" in known else known
    given = {name: value for name, value in shape.items() if name in taken}
    return factory(**{**given, **entry.defaults, **model.options})


def method_factory(method: Component, site: Site) -> Any:
    """The class or function that makes a method's strategy."""
    return resolve(METHODS.get(method.name, Entry(method.name)).target, site.folder)


def stock_name(factory: Any) -> str | None:
    """The name of the strategy of Avalanche that ``factory`` is, if it is one."""
    while isinstance(factory, partial):
        factory = factory.func
    stock = getattr(factory, "__module__", "").startswith("avalanche.")
    return factory.__name__ if stock else None


def only_tests_with_batch_statistics(cell: Cell, site: Site) -> bool:
    """Whether a cell asks for them, and its method has no option to train by them."""
    known = parameters(method_factory(cell.method, site))
    return cell.settings.batch_statistics and "batch_statistics" not in known


def build_strategy(
    cell: Cell, benchmark: Any, site: Site, plugins: Sequence[Any] = ()
) -> SupervisedTemplate:
    """Build a cell's network, optimizer and strategy, without any metric."""
    settings, factory = cell.settings, method_factory(cell.method, site)
    labelled = benchmark.info.scenario == "task"
    options = _method_options(factory, cell, benchmark, site)
    network = build_network(cell.model, benchmark, site)
    optimizer = _build_optimizer(network, settings, site.device)
    if labelled and stock_name(factory):
        network = TaskHeads(network)
    if settings.schedule == "linear" and not settings.online:  # Its end is unknown.
        plugins = [LinearDecayPlugin(), *plugins]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        evaluator = EvaluationPlugin(collect_all=False)
    strategy = factory(
        model=network,
        optimizer=optimizer,
        train_epochs=settings.epochs,
        train_mb_size=settings.batch_size,
        eval_mb_size=_EVAL_BATCH,
        device=site.device,
        plugins=list(plugins),
        evaluator=evaluator,
        **options,
    )
    if not all(plugin in strategy.plugins for plugin in plugins):
        reason = "the strategy drops those that it is given, which measure it"
        raise refusal("plugins", reason, "pass them on to SupervisedTemplate")
    has_heads = any(isinstance(m, MultiTaskModule) for m in network.modules())
    needs_heads = labelled and not as_objective(benchmark.info.objective).generates
    if needs_heads and strategy.model is network and not has_heads:
        warnings.warn(
            "One head serves all its tasks, while other methods have a head for each. "
            "Subclass FineTuning, or wrap the network in TaskHeads.",
            stacklevel=2,
        )
    # Even with no metric it would copy the experience in every callback.
    strategy.plugins[:] = [p for p in strategy.plugins if p is not evaluator]
    treat_equally(strategy, online=settings.online)
    return strategy


def _method_options(
    factory: Any, cell: Cell, benchmark: Any, site: Site
) -> dict[str, Any]:
    entry = METHODS.get(cell.method.name, Entry(cell.method.name))
    known = parameters(factory)
    policy = resolve(entry.policy[1], site.folder) if entry.policy else None
    for_policy = parameters(policy) if policy else {}
    every = {**known, **for_policy}
    if "**" not in every:
        # Policies are objects, which a protocol cannot hold.
        valid = every.keys() - _FROM_RUNNER - {"reuse", "allocation", "distributed"}
        raise_any(_unknown(cell.method.options, valid, "model_options", "tune"))
    required = {k for k, p in every.items() if p.default is inspect.Parameter.empty}
    options = {**entry.defaults, **cell.method.options}
    if "expected_tasks" in required:
        options.setdefault("expected_tasks", "stream")
    if options.get("expected_tasks") == "stream":
        options["expected_tasks"] = len(benchmark.train_stream)
    if isinstance(router := options.get("router"), dict):
        raise_any(_unknown(router, parameters(ClassStatistics)))
        options["router"] = ClassStatistics(**router)
    elif router == InputStatistics.__name__:
        options["router"] = InputStatistics()
    if "shared_head" in known:
        options.setdefault("shared_head", benchmark.info.scenario != "task")
    if "batch_statistics" in known:
        options["batch_statistics"] = cell.settings.batch_statistics
    stepping = cell.settings.model_dump(include=_STEPPING, exclude_defaults=True)
    raise_any(
        Problem(name, "this method does not take it", "leave it out")
        for name in stepping
        if not known.keys() & {name, "**"}
    )
    options |= stepping
    if not as_objective(objective := benchmark.info.objective).has_classes:
        if not known.keys() & {"objective", "**"}:
            reason = f"this method takes none, so it cannot train for {objective}"
            raise refusal("objective", reason, "choose another method, such as naive")
        options["objective"] = objective
    if "criterion" in required:
        options["criterion"] = as_objective(objective).criterion()
    if entry.policy and policy:
        given = {key: options.pop(key) for key in for_policy if key in options}
        options[entry.policy[0]] = policy(**given)
    return options


def _build_optimizer(
    network: nn.Module, settings: Settings, device: str
) -> torch.optim.Optimizer:
    options = settings.model_dump(include={"lr", "weight_decay"})
    if settings.nesterov and not settings.momentum:
        raise refusal("nesterov", "it needs momentum", "set momentum, such as 0.9")
    if settings.optimizer == "sgd":
        options |= settings.model_dump(include={"momentum", "nesterov"})
    elif settings.momentum:
        reason = f"{settings.optimizer} does not take it"
        raise refusal("momentum", reason, 'set it to 0, or optimizer = "sgd"')
    kind = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}[settings.optimizer]
    fused = device.startswith(("cpu", "cuda")) or None  # Others may lack the kernel.
    return getattr(torch.optim, kind)(network.parameters(), fused=fused, **options)


def _unknown(
    options: Mapping[str, Any], valid: Iterable[str], *more: str
) -> list[Problem]:
    own = set(valid)
    problems = []
    for key in options.keys() - own:
        remedy = suggest(key, {*own, *Settings.model_fields, "label", "sweep", *more})
        problems.append(Problem(key, "there is no such option or setting", remedy))
    return sorted(problems, key=str)
