"""The command line. Each command imports what it needs, so ``--help`` is quick."""

from avalanche_isolation.cli.app import main

__all__ = ["main"]
