"""The entry point that scripts installed by version 0.1.0 import."""

from avalanche_isolation.cli import main

__all__ = ["main"]
