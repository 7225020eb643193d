"""Routers: they choose a sample's task where no label does."""

from avalanche_isolation.routing.base import Router
from avalanche_isolation.routing.statistics import InputStatistics

__all__ = ["InputStatistics", "Router"]
