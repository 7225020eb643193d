"""Running cells on Ray. Workers send their results back, and the driver writes them."""

from __future__ import annotations

import logging
import os
import shutil
import site as python_site
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from avalanche_isolation._errors import IsolationError, refusal
from avalanche_isolation._files import user_path, write_text
from avalanche_isolation.experiments.protocol.cells import Cell
from avalanche_isolation.experiments.results import Result, read, result_path
from avalanche_isolation.experiments.running import saved_models
from avalanche_isolation.experiments.running.progress import scratch_path

if TYPE_CHECKING:
    from avalanche_isolation.experiments.running.building import Site
    from avalanche_isolation.experiments.running.joblib_backend import Outcome

_Sent = tuple[list[Result], dict[str, bytes]]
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
    """Runs each cell as a Ray task with one core.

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

    def __call__(self, cells: list[Cell], out: Path, site: Site) -> Iterator[Outcome]:
        there = replace(
            site,
            folder=site.folder.absolute(),
            data_root=user_path(site.data_root or "data").absolute(),
            device=self.device,
        )
        with self.remote(_run_there) as (ray, run):
            waiting = {run(cell, there): cell.key for cell in cells}
            while waiting:
                (done,), _ = ray.wait(list(waiting))
                key = waiting.pop(done)
                try:
                    yield key, _keep(ray.get(done), out, key)
                except ray.exceptions.RayError as error:
                    yield key, _fault(error, out, key, self.retries)

    @contextmanager
    def remote(self, function: Callable[..., Any]) -> Iterator[tuple[Any, Any]]:
        """Connect, and yield Ray and what starts a call of ``function`` on a worker."""
        home = None if self.address else str(Path.home())
        with self._connected() as ray:
            task = ray.remote(num_cpus=1, num_gpus=self.gpus, max_retries=self.retries)
            yield ray, partial(task(_at_home).remote, home, function)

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


def _at_home(home: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
    if home is not None:
        os.environ["HOME"] = home
    return function(*arguments)


def _run_there(cell: Cell, site: Site) -> _Sent | str:
    """A cell's results and its model's files, or the reason why it was refused."""
    from avalanche_isolation.experiments.running.cell_run import run_cell
    from avalanche_isolation.experiments.running.joblib_backend import keep_freed_memory

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        try:
            run_cell(cell, Path(folder), site)
        except IsolationError as error:
            return str(error)
        results = [read(Result, path) for path in Path(folder).glob("cells/*.json")]
        model = saved_models.model_path(Path(folder), cell.key)
        return results, saved_models.pack(model)


def _keep(sent: _Sent | str, out: Path, key: str) -> str | None:
    if isinstance(sent, str):
        return sent
    results, model = sent
    if model:
        saved_models.keep_model(out, key, partial(saved_models.unpack, model))
    for result in results:
        shutil.rmtree(scratch_path(out, result.cell.key), ignore_errors=True)
        if not result_path(out, result.cell.key).exists():
            result.write(result_path(out, result.cell.key))
    return None


def _fault(error: Exception, out: Path, key: str, retries: int) -> str:
    log = scratch_path(out, key) / "error.log"
    write_text(log, str(error))
    cause = getattr(error, "cause", None)
    if cause is None:
        died = f"its process died in each of {retries + 1} attempt(s)"
        crashed = type(error).__name__ in ("WorkerCrashedError", "NodeDiedError")
        return f"{died if crashed else type(error).__name__} (see {log})"
    return f"{type(cause).__name__}: {cause} (traceback in {log})"
