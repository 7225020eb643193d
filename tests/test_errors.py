"""Suggestions for unknown names."""

import pytest

from avalanche_isolation._errors import suggest

VALID = ["grapa", "grapa-plus", "ewc", "split-mnist", "cifar10", "cifar100"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("GRAPA_Plus", "grapa-plus"),
        ("grappa", "grapa"),
        ("ecw", "ewc"),
        ("split-mnsit", "split-mnist"),
        ("CIFAR-10", "cifar10"),
    ],
)
def test_a_slip_of_spelling_gets_the_intended_name(typed, meant):
    assert suggest(typed, VALID) == f"write {meant!r}"


@pytest.mark.parametrize("typed", ["ranpac", "split-tiny-imagenet", "split-cifar", 7])
def test_another_name_gets_the_whole_list(typed):
    assert suggest(typed, VALID) == f"use one of {', '.join(sorted(VALID))}"
