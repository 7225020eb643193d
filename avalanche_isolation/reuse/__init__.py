"""Reuse policies: which frozen weights of older tasks a new task sees."""

from avalanche_isolation.reuse.base import RandomReuse, ReuseAll, ReuseNone, ReusePolicy
from avalanche_isolation.reuse.gradient_vote import GradientVote
from avalanche_isolation.reuse.grafting import Grafting
from avalanche_isolation.reuse.learned import LearnedReuse

__all__ = [
    "GradientVote",
    "Grafting",
    "LearnedReuse",
    "RandomReuse",
    "ReuseAll",
    "ReuseNone",
    "ReusePolicy",
]
