"""Reuse policies: which frozen weights of older tasks a new task sees."""

from avalanche_isolation.reuse.base import RandomReuse, ReuseAll, ReuseNone, ReusePolicy
from avalanche_isolation.reuse.gradient_vote import GradientVote

__all__ = ["GradientVote", "RandomReuse", "ReuseAll", "ReuseNone", "ReusePolicy"]
