"""Avalanche's own experiences, metrics and plugins, as our strategies need them."""
