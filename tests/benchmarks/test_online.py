"""The builder of recurring and blurred streams."""

import pytest
import torch

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import named_benchmark, online_stream
from tests import helpers as h


def numbered(count=1000, labels=(0, 0, 0)):
    """A stream whose inputs are serial numbers, and whose classes are experiences."""
    pairs = [
        (torch.arange(count)[:, None] + 1.0 * i * count, torch.full((count,), i))
        for i in range(len(labels))
    ]
    return h.benchmark_of(pairs, pairs, list(labels)).train_stream


def read(stream):
    samples = [part.dataset[i] for part in stream for i in range(len(part.dataset))]
    return [int(s[0]) for s in samples], torch.tensor([int(s[1]) for s in samples])


def test_visits_share_out_an_experience_and_hide_their_boundaries():
    stream = online_stream(numbered(100), 32, visits=[0, 1, 0, 2])
    numbers, origins = read(stream)
    assert sorted(numbers) == list(range(300)) != numbers
    assert origins.tolist() == [0] * 50 + [1] * 100 + [0] * 50 + [2] * 100
    assert stream.boundaries == [50, 150, 200]
    assert [len(part.dataset) for part in stream] == [32] * 9 + [12]
    assert read(stream[2:4])[0] == numbers[64:128] and len(stream[-1].dataset) == 12
    assert read(online_stream(numbered(100), visits=[0, 1, 0, 2]))[0] == numbers
    assert read(online_stream(numbered(100), visits=[0, 1, 0, 2], seed=1))[0] != numbers


@pytest.mark.parametrize(("told", "labels"), [(True, (0, 0)), (False, (0, 1))])
def test_no_part_spans_a_told_boundary_or_two_labels(told, labels):
    stream = online_stream(numbered(50, labels), 32, access_task_boundaries=told)
    facts = [(len(p.dataset), p.is_first_subexp, p.is_last_subexp) for p in stream]
    assert facts == [(32, True, False), (18, False, True)] * 2
    assert stream[0].access_task_boundaries == told


def test_a_blurred_change_is_linear():
    numbers, origins = read(online_stream(numbered(2000, (0, 0)), 500, blur=2000))
    assert sorted(numbers) == list(range(4000))
    shares = origins.view(8, -1).float().mean(1)
    expected = torch.tensor([0, 0, 1, 3, 5, 7, 8, 8]) / 8
    assert torch.allclose(shares, expected, atol=0.05)


def test_strays_have_their_share():
    numbers, origins = read(online_stream(numbered(), 500, stray=0.1))
    assert sorted(numbers) == list(range(3000))
    strays = origins.view(3, -1) != torch.arange(3)[:, None]
    assert torch.allclose(strays.float().mean(1), torch.tensor(0.1), atol=0.025)


def test_a_mixed_part_shows_each_experience_as_it_is():
    whole = named_benchmark("digits-domains", image_size=8, train_limit=20).train_stream
    (part,) = online_stream(whole, 60, blur=60)
    x, *_ = part.dataset.collate_fn([part.dataset[i] for i in range(60)])
    every = torch.stack([e.dataset[i][0] for e in whole for i in range(20)])
    assert sorted(x.flatten(1).tolist()) == sorted(every.flatten(1).tolist())


@pytest.mark.parametrize(
    ("labels", "options", "said"),
    [
        ((0, 1), {"blur": 5}, "scenario='domain'"),
        ((0,), {"stray": 0.1}, "add experiences"),
        ((0, 0), {"visits": [0, 2]}, "from 0 to 1"),
        ((0, 0), {"visits": [0] * 11}, "cannot fill 11"),
        ((0, 0), {"size": 0, "stray": 2}, "2 problems"),
    ],
)
def test_bad_options_are_refused(labels, options, said):
    with pytest.raises(IsolationError, match=said):
        online_stream(numbered(10, labels), **options)
