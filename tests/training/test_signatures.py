"""A strategy's options stand once, and show wherever users look for them."""

import inspect

import pytest

from avalanche_isolation import training
from avalanche_isolation.training import IsolatingStrategy, StrategyOptions

METHODS = ["GRAPA", "GRAPAPlus", "AdaptCL", "RoutedAdaptCL", "Graft"]


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def test_the_annotation_lists_what_a_strategy_takes():
    taken = keywords(IsolatingStrategy.__init__).keys() - {"isolation"}
    assert StrategyOptions.__annotations__.keys() == taken


@pytest.mark.parametrize("name", METHODS)
def test_a_strategy_has_the_options_and_defaults_of_its_plugin(name):
    own = keywords(getattr(training, f"{name}Plugin"))
    shown = keywords(getattr(training, name).__init__)
    assert own.items() <= shown.items()
    assert shown.keys() == own.keys() | StrategyOptions.__annotations__.keys()
