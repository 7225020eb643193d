"""From the command line's target and flags to a protocol."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avalanche_isolation._errors import Problem, raise_any, refusal
from avalanche_isolation._files import readable, user_path
from avalanche_isolation.benchmarks.catalog import STREAMS
from avalanche_isolation.experiments.protocol.cells import digest, slug
from avalanche_isolation.experiments.protocol.parsing import (
    Protocol,
    parse_protocol,
    read_document,
)

if TYPE_CHECKING:
    from avalanche_isolation.experiments.running.ray_backend import RayBackend

_RETRIES = 2  # Enough for a lost node, and little waste on a cell that always dies.
_DEFAULT_METHODS = [
    *("grapa", "grapa-plus", "adaptcl"),
    *("naive", "independent", "lwf", "ewc", "packnet"),
]


def ray_backend(
    name: str,
    device: str,
    address: str | None,
    gpus: float | None,
    retries: int | None,
    jobs: int | None,
) -> RayBackend | None:
    """Ray's backend, if it is named. Flags that cannot take effect are refused."""
    if name not in ("joblib", "ray"):
        raise refusal("--backend", f"{name!r} is unknown", "give joblib or ray")
    flags = {"--ray-address": address, "--gpus-per-cell": gpus, "--retries": retries}
    raise_any(
        Problem(flag, "it applies only to Ray", "add --backend ray")
        for flag, value in flags.items()
        if value is not None and name != "ray"
    )
    if name == "ray" and (":" in device or (gpus is not None and device != "auto")):
        reason = "Ray gives each cell its device"
        raise refusal("--device", reason, "leave it out, and give --gpus-per-cell")
    if address and jobs:
        raise refusal("--jobs", "a cluster runs a cell on each core", "leave it out")
    if gpus is not None and not (gpus <= 1 or gpus.is_integer()):
        remedy = "give a whole number, or a fraction of one"
        raise refusal("--gpus-per-cell", f"{gpus:g} cannot be reserved", remedy)
    if name != "ray":
        return None

    from avalanche_isolation._processes import default_jobs
    from avalanche_isolation.experiments.running import ray_backend
    from avalanche_isolation.subnets.devices import choose_device

    there, gpus = ray_backend.placement(device, choose_device(device), address, gpus)
    jobs = jobs or default_jobs("cpu" if gpus else there)  # Ray shares out the GPUs.
    retries = _RETRIES if retries is None else retries
    return ray_backend.RayBackend(address, jobs, there, gpus, retries)


def image_settings(size: str | None, augment: str | None = None) -> dict[str, Any]:
    """Turn ``--image-size`` and ``--augment`` into the settings of a protocol."""
    choices = {None: None, "none": False, "shift": True, "flip": "flip"}
    if augment not in choices:
        raise refusal(
            "--augment", f"{augment!r} is unknown", "give none, shift or flip"
        )
    if size is not None and not re.fullmatch(r"[0-9]+([xX][0-9]+)?", size):
        remedy = "give a side such as 112, or a height and a width such as 96x128"
        raise refusal("--image-size", f"{size!r} is no size", remedy)
    sides = [int(side) for side in re.findall("[0-9]+", size or "")]
    return {
        "image_size": sides[0] if len(sides) == 1 else sides or None,
        "augment": choices[augment],
    }


def _stream_entry(
    name: str | None, sources: list[str] | None, options: dict[str, Any]
) -> dict[str, Any]:
    """Describe the stream of a command as a protocol would."""
    if name and sources:
        raise refusal(
            "--source", f"the stream is already {name}", "give one of the two"
        )
    entry: dict[str, Any] = {"name": name or "digits"}
    if sources:
        label = "+".join(Path(source).absolute().stem for source in sources)
        entry = {"name": readable(label), "sources": sources}
    return entry | options


def requested_protocol(
    target: str | None,
    sources: list[str] | None,
    stream_options: dict[str, str | None],
    lists: dict[str, str | None],
    settings: dict[str, Any],
) -> Protocol:
    """Read or make the protocol, and let the flags that were given replace its values.

    :param stream_options: ``scenario`` and ``objective``.
    :param lists: ``methods``, ``models`` and ``seeds``, separated by commas.
    """
    forced = {key: value for key, value in settings.items() if value is not None}
    chosen = {key: _split(key, text) for key, text in lists.items() if text is not None}
    options = {key: value for key, value in stream_options.items() if value}
    if not target or not target.lower().endswith(".toml"):
        stream = _stream_entry(target, sources, options)
        content = {"title": stream["name"], "streams": [stream]}
        content |= _defaults(stream) | chosen
        return parse_protocol(content, slug(stream["name"]), Path(), forced)
    if flags := [f"--{key}" for key in ["source"] * bool(sources) + list(options)]:
        reason = "a protocol names its own streams"
        raise refusal(", ".join(flags), reason, "set them in its streams")
    path = user_path(target)
    content = read_document(path)
    for key, names in chosen.items():
        content[key] = names if key == "seeds" else _select(content.get(key), names)
    if "methods" in chosen:
        content.pop("reference", None)
    name = readable(path.stem.lstrip("."))
    if forced or chosen:  # The plain name is kept for the protocol as written.
        content.setdefault("title", name)
        name += f"~{digest([forced, chosen])[:6]}"
    return parse_protocol(content, name, path.parent, forced)


def _defaults(stream: dict[str, Any]) -> dict[str, Any]:
    """The methods and the model that suit a stream's objective."""
    known = None if "sources" in stream else STREAMS.get(stream["name"])
    if not (name := known.objective if known else stream.get("objective")):
        return {"methods": _DEFAULT_METHODS}

    from avalanche_isolation.subnets.objectives import as_objective

    objective = as_objective(name)
    # LwF distils the probabilities of a sample's one class.
    methods = [m for m in _DEFAULT_METHODS if m != "lwf" or objective.has_classes]
    return {"methods": methods} | ({"models": ["unet"]} if objective.per_pixel else {})


def _split(key: str, text: str) -> list[Any]:
    items = [item.strip() for item in text.split(",") if item.strip()]
    return [int(i) if key == "seeds" and i.isdecimal() else i for i in items]


def _select(entries: Any, names: list[str]) -> list[Any]:
    """Take the protocol's entries with these labels, and other names as they are."""
    listed = entries if isinstance(entries, list) else []
    tables = [entry for entry in listed if isinstance(entry, dict)]
    selected: list[Any] = []
    for name in names:
        found: list[Any] = [t for t in tables if t.get("label", t.get("name")) == name]
        selected += found or [name]
    return selected
