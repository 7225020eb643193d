"""Calling the optional libraries, and turning their failures into refusals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from avalanche_isolation._errors import IsolationError, refusal

SAVING = "save it there with save_pretrained, with its image processor or tokenizer"


def library(module: str, name: str) -> Any:
    """Import a module that the model ``name`` needs."""
    try:
        return import_module(module)
    except ImportError as error:
        remedy = 'run pip install "avalanche_isolation[pretrained]"'
        raise refusal(name, f"it needs {module}", remedy) from error


@contextmanager
def loading(name: str, remedy: str) -> Iterator[None]:
    """Refuse the model ``name`` if the block fails."""
    try:
        yield
    except IsolationError:
        raise
    except Exception as error:  # The network, the folder or the files in it.
        said = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        if "trust_remote_code" in said:
            remedy = (
                "read that code, and if you trust it pass trust_remote_code=True to "
                "Backbone.open, or --trust-remote-code to a command"
            )
            raise refusal(name, "it needs code of its own", remedy) from error
        raise refusal(name, f"it cannot be loaded ({said:.400})", remedy) from error


@contextmanager
def quietly(transformers: Any) -> Iterator[None]:
    """Hide the progress bars, and the report that the head is new."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
