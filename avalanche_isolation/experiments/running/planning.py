"""From a protocol to its cells, trying everything that can fail before training."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from avalanche_isolation._errors import IsolationError, Problem, raise_any, refusal
from avalanche_isolation.experiments.protocol.cells import Cell, digest
from avalanche_isolation.experiments.protocol.parsing import Protocol, Variant
from avalanche_isolation.experiments.results import Group
from avalanche_isolation.experiments.running import building, checks
from avalanche_isolation.experiments.running.digests import with_digests
from avalanche_isolation.experiments.running.import_paths import import_file


class Candidate(NamedTuple):
    """One choice of a method's tuned values.

    :param trial: The cell that scores it on the validation stream, if there are others.
    :param cells: The cells that run, one a seed, if it wins.
    """

    values: dict[str, Any]
    trial: Cell | None
    cells: list[Cell]


def plan_study(
    protocol: Protocol, site: building.Site
) -> list[tuple[Group, list[Candidate]]]:
    """List each stream, model and method, still without cells, and its candidates.

    :raises IsolationError: With the problems of all of them.
    """
    import_file.cache_clear()  # A study reads each of the user's files afresh.
    planner, plans, problems = _Planner(protocol, site), [], list[Problem]()
    for parts in itertools.product(protocol.streams, protocol.models, protocol.methods):
        candidates = []
        for tuned in parts[-1].candidates:
            try:
                candidates.append(planner.candidate(*parts, tuned))
            except IsolationError as error:
                problems += error.problems
        kinds = dict(zip(("stream", "model", "method"), parts, strict=True))
        labels: dict[str, Any] = {kind: part.label for kind, part in kinds.items()}
        sweeps = {
            kind: {"family": part.family, "point": part.point}
            for kind, part in kinds.items()
            if part.point
        }
        plans.append((Group(**labels, cells={}, sweeps=sweeps), candidates))
    raise_any(dict.fromkeys(problems))
    return plans


class _Planner:
    """Builds each backbone, benchmark and network once, however many cells share it."""

    def __init__(self, protocol: Protocol, site: building.Site):
        self.protocol, self.site = protocol, site
        self._built: dict[str, Any] = {}

    def candidate(
        self, stream: Variant, model: Variant, method: Variant, tuned: dict[str, Any]
    ) -> Candidate:
        site, network = self.site, f"models: {model.family}"
        cell = self.protocol.cell(stream, model, method.name, method.values | tuned)
        key: list[Any] = [cell.model.model_dump()]
        backbone = self._once(network, key, building.open_backbone, cell.model, site)
        base = backbone and (backbone.name, backbone.revision)

        def benchmark_of(cell: Cell) -> Any:
            key = [cell.stream.model_dump(), building.data_options(cell), base]
            place = f"streams: {stream.family}"
            return self._once(place, key, building.build_benchmark, cell, site)

        def named(cell: Cell) -> Cell:
            benchmark = benchmark_of(cell)
            with _problems_at(f"methods: {method.family}"):
                return with_digests(cell, benchmark, site.folder)

        benchmark = benchmark_of(cell)
        key += [tuple(benchmark.info.input_shape), benchmark.info.objective]
        self._once(network, key, checks.check_network, cell, benchmark, site)
        with _problems_at(f"methods: {method.family}"):
            checks.check_strategy(cell, benchmark, site)
        trial = cell.changed(evaluate_on="validation", curves=False)
        return Candidate(
            tuned,
            named(trial) if len(method.candidates) > 1 else None,
            [named(cell.model_copy(update={"seed": s})) for s in self.protocol.seeds],
        )

    def _once(
        self, place: str, key: Any, build: Callable[..., Any], *given: Any
    ) -> Any:
        """Call ``build`` once for each key, and repeat its result or its error."""
        if (key := digest(key)) not in self._built:
            try:
                with _problems_at(place):
                    self._built[key] = build(*given)
            except IsolationError as error:
                self._built[key] = error
        if isinstance(built := self._built[key], IsolationError):
            raise built
        return built


@contextmanager
def _problems_at(place: str) -> Iterator[None]:
    try:
        yield
    except IsolationError as error:
        placed = (replace(p, place=f"{place}: {p.place}") for p in error.problems)
        raise IsolationError(placed) from error
    except Exception as error:  # Constructors named by import path raise anything.
        reason = f"trying it raised {type(error).__name__}: {error}"
        raise refusal(place, reason, "check its options") from error
