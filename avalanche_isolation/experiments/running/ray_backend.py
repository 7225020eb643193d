"""Calling a function on many items on Ray, for studies and ``learn``."""

from __future__ import annotations

import logging
import os
import site as python_site
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from avalanche_isolation._errors import refusal
from avalanche_isolation._processes import Failure, keep_freed_memory

_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def placement(
    asked: str, found: str, address: str | None, gpus: float | None
) -> tuple[str, float]:
    """Choose a cell's device on its worker, and the GPUs that it reserves.

    :param asked: The device as the user gave it.
    :param found: What that means on this machine.
    :param gpus: The GPUs that the user asked for, which are CUDA's.
    """
    if gpus is not None:
        return "cuda" if gpus else "cpu", gpus
    if found == "cuda":
        return "cuda", 1.0
    # This machine's accelerator says nothing about a cluster's.
    return "cpu" if address and asked == "auto" else found, 0.0


@dataclass(frozen=True)
class RayBackend:
    """Runs each call as a Ray task with one core.

    :param address: A running cluster's. Without one, a private instance of ``jobs``
        cores starts on loopback, with no dashboard and no usage reports.
    :param device: Where a cell trains on its worker.
    :param gpus: The GPUs that a cell reserves, or a fraction of one.
    :param retries: How often a cell starts again after its worker or node has died.
    """

    address: str | None
    jobs: int
    device: str
    gpus: float
    retries: int

    def map(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterator[tuple[int, Any]]:
        """Yield each item's position as it ends, with its result or a ``Failure``."""
        home = None if self.address else str(Path.home())
        with self._connected() as ray:
            task = ray.remote(num_cpus=1, num_gpus=self.gpus, max_retries=self.retries)
            start = partial(task(_on_worker).remote, home, function)
            waiting = {start(item): position for position, item in enumerate(items)}
            while waiting:
                (done,), _ = ray.wait(list(waiting))
                try:
                    result = ray.get(done)
                except ray.exceptions.RayError as error:
                    result = Failure(self._reason(error), str(error))
                yield waiting.pop(done), result

    def _reason(self, error: Exception) -> str:
        if (cause := getattr(error, "cause", None)) is not None:
            return f"{type(cause).__name__}: {cause}"
        died = f"its process died in each of {self.retries + 1} attempt(s)"
        name = type(error).__name__
        return died if name in ("WorkerCrashedError", "NodeDiedError") else name

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        with ExitStack() as stack:
            stack.enter_context(
                patch.dict(os.environ, {} if self.address else _LOOPBACK)
            )
            ray = _import_ray()
            home = stack.enter_context(tempfile.TemporaryDirectory())
            stack.callback(ray.shutdown)
            if self.address:
                try:
                    ray.init(self.address, **quiet)
                except (ConnectionError, ValueError) as error:
                    reason = f"no cluster answers at {self.address!r} ({error})"
                    remedy = "give HOST:PORT of a running head node, or leave it out"
                    raise refusal("--ray-address", reason, remedy) from None
            else:
                with _as_configured(Path(home)):
                    ray.init(
                        "local", num_cpus=self.jobs, include_dashboard=False, **quiet
                    )
            found = ray.cluster_resources().get("GPU", 0)
            if found < self.gpus:
                reason = f"a cell asks for {self.gpus:g}, and Ray found {found:g}"
                remedy = "ask for fewer, or name a cluster that has them"
                short = refusal("--gpus-per-cell", reason, remedy)
                if not self.address:
                    raise short
                warnings.warn(f"{short} Waiting for the cluster to grow.", stacklevel=2)
            yield ray


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        remedy = 'install it with pip install ".[ray]"'
        raise refusal("--backend ray", "Ray is not installed", remedy) from None
    return ray


def _as_configured(home: Path) -> Any:
    """Start processes in a home folder that holds an empty cluster configuration.

    Where Ray finds none, it asks the clouds' metadata servers which cloud this is,
    even with usage reports off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    return patch.dict(
        os.environ, HOME=str(home), PYTHONUSERBASE=python_site.getuserbase()
    )


def _on_worker(home: str | None, function: Callable[[Any], Any], item: Any) -> Any:
    """Call ``function`` with the user's own home folder, where the caches lie."""
    if home is not None:
        os.environ["HOME"] = home
    keep_freed_memory()
    return function(item)
