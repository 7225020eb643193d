"""Routers: they choose a sample's task where no label does."""

from avalanche_isolation.routing.base import Network, Router
from avalanche_isolation.routing.classes import ClassStatistics
from avalanche_isolation.routing.statistics import InputStatistics

__all__ = ["ClassStatistics", "InputStatistics", "Network", "Router"]
