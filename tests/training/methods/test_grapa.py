"""The vote, the search and the budget."""

from functools import partial

import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from gymnasium.utils.env_checker import check_env
from torch import nn

from avalanche_isolation import GRAPA, IsolationError
from avalanche_isolation.allocation import (
    A2CAgent,
    A2CSearch,
    AllocationPolicy,
    Bisection,
    FixedRate,
    LinearDecay,
    PruningEnv,
)
from avalanche_isolation.allocation.environment import sample_complexity, separability
from avalanche_isolation.reuse import GradientVote, ReuseNone, ReusePolicy
from avalanche_isolation.training import (
    H2,
    GrowBrain,
    IsolatedPackNet,
    PackNetStar,
    Partition,
)
from tests import helpers as h


def cliff(rate):
    """An accuracy that holds up to a rate of 0.7 and then collapses."""
    return 0.9 * float(np.clip(1 - 4 * (rate - 0.7), 0, 1))


def test_the_environment_passes_gymnasiums_check():
    check_env(PruningEnv(cliff, 0.9, (0.3, 0.5, 0.7)), skip_render_check=True)


@pytest.mark.parametrize(
    ("rate", "reward"),
    [(0.25, 0.125), (0.75, 0.8**5 * 0.75**1.5), (0.85, -1), (0.0, 0.2**1.5)],
)
def test_the_reward(rate, reward):
    env = PruningEnv(cliff, 0.9, (0.1, 0.2, 0.3), min_rate=0.2)
    assert env.reset()[0] == pytest.approx([0, 0.9, 0.1, 0.2, 0.3])
    observation, earned, *_ = env.step(np.array([rate]))
    assert earned == pytest.approx(reward)
    assert observation[:2] == pytest.approx([max(rate, 0.2), cliff(rate)])


@pytest.mark.parametrize(
    ("rates", "steps"),
    [
        ([0.5] * 30, 6),
        ([0.1, 0.2, 0.3, 0.4] + [0.1] * 30, 8),
        (np.arange(1, 30) / 50, 20),
    ],
)
def test_an_episode_takes_six_to_twenty_steps(rates, steps):
    env = PruningEnv(cliff, 0.9)
    env.reset()
    for rate in rates:
        if any(env.step(np.array([rate]))[2:4]):
            break
    assert len(env.probes) == steps


@pytest.mark.parametrize("best", [0.3, 0.75])
def test_the_agent_learns_a_known_best_rate(best):
    torch.manual_seed(0)
    env = PruningEnv(lambda rate: 1 - 0.55 * abs(rate - best), 1, alpha=12, beta=0)
    agent = A2CAgent()
    assert 6500 < sum(p.numel() for p in agent.parameters()) < 7500
    assert abs(agent.policy(env.reset()[0]).mean - best) > 0.15
    for _ in range(80):
        agent.run_episode(env)
    assert abs(agent.policy(env.reset()[0]).mean - best) < 0.07


def test_descriptors():
    line = torch.arange(10.0)[:, None] * torch.ones(4)
    cross = torch.cat([torch.eye(4), -torch.eye(4)])
    assert sample_complexity(line) == pytest.approx(1 / 4, abs=1e-4)
    assert sample_complexity(cross) == pytest.approx(1, abs=1e-4)
    features = torch.tensor([[0.0], [2], [4], [6]])
    assert separability(features, torch.tensor([0, 0, 1, 1])) == pytest.approx(16 / 20)


def test_the_record_explains_the_votes_and_the_rate():
    strategy = h.trained(h.toy(), method=GRAPA)
    model, record = strategy.model, strategy.records[2]
    owners, weights = model.ownership(), model.export(2).state_dict()
    assert {(v.subnetwork, v.layer) for v in record.votes} == {
        (old, layer) for old in (0, 1) for layer in owners
    }
    for vote in record.votes:
        assert vote.reused == (sum(cosine > 0 for cosine in vote.cosines) >= 2)
        seen = weights[vote.layer][owners[vote.layer] == vote.subnetwork] != 0
        assert seen.all() if vote.reused else not seen.any()
    assert 6 <= len(record.probes) <= 20
    assert record.rate == max(record.probes, key=lambda probe: probe.reward).rate
    owned, left = (sum(int((o == i).sum()) for o in owners.values()) for i in (2, -1))
    assert left / (left + owned) == pytest.approx(record.rate, abs=0.01)
    assert f"pruning rate {record.rate:.3f}" in str(record)
    # Three epochs of the vote, a quarter for each probe, one for the stored gradient.
    assert record.extra_steps == 3 * 6 + 2 * len(record.probes) + 6


class FirstGradient(ReusePolicy):
    def select(self, trial):
        trial.reuse({name: ~layer.free for name, layer in trial.layers.items()})
        self.gradients = trial.gradients()
        return {}


@pytest.mark.parametrize("sign", [1, -1, 0])
def test_the_vote_follows_the_stored_gradient(sign):
    benchmark, still = h.two_tasks(), partial(h.sgd, lr=0.0)
    spy, vote = FirstGradient(), GradientVote()
    h.trained(benchmark, h.mlp(), reuse=spy, optimizer=still)
    strategy = h.make(h.quick, h.mlp(), still, reuse=vote)
    strategy.train(benchmark.train_stream[0])
    vote.load_state_dict({name: sign * g for name, g in spy.gradients.items()})
    strategy.train(benchmark.train_stream[1])
    assert len(strategy.records[1].votes) == 2
    for cast in strategy.records[1].votes:
        assert cast.cosines == pytest.approx([sign] * 3, abs=1e-4)
        assert cast.reused == (sign == 1)


def test_the_agent_is_kept_from_task_to_task():
    search = A2CSearch()
    strategy = h.trained(h.two_tasks(), allocation=search)
    steps = search.state_dict()["optimizer"]["state"][0]["step"]
    assert steps == sum(len(record.probes) for record in strategy.records)


@pytest.mark.parametrize("search", [A2CSearch, Bisection])
def test_a_floor_that_no_step_meets_takes_the_most_accurate(search):
    with pytest.warns(UserWarning, match="No pruning rate kept 100%"):
        strategy = h.trained(
            h.toy([range(8)]), h.mlp(), allocation=search(min_retention=1), budget=0.002
        )
    record = strategy.records[0]
    assert record.rate == max(record.probes, key=lambda probe: probe.accuracy).rate


def test_the_budget_raises_the_rate_and_then_refuses():
    benchmark = h.toy()
    strategy = h.make(h.quick, h.cnn(), allocation=FixedRate(0.7), budget=0.4)
    strategy.train(benchmark.train_stream[:2])
    assert [r.rate for r in strategy.records] == pytest.approx([0.7, 6 / 7], abs=1e-3)
    assert 0.399 < strategy.model.usage().used_fraction <= 0.4
    with pytest.raises(IsolationError, match=r"budget=0.4: it is spent"):
        strategy.train(benchmark.train_stream[2])
    assert strategy.model.subnetworks == {0: 0, 1: 1}


@pytest.mark.parametrize(
    ("allocation", "shares"),
    [(LinearDecay(3), [1 / 3] * 3), (FixedRate([0.9, 0.5]), [0.1, 0.45, 0.225])],
)
def test_scheduled_rates(allocation, shares):
    usage = h.trained(
        h.toy(count=16), allocation=allocation, reuse=ReuseNone()
    ).model.usage()
    owned = [task.owned / sum(usage.layer_sizes.values()) for task in usage.tasks]
    assert owned == pytest.approx(shares, abs=0.005)
    assert [task.reused for task in usage.tasks] == [0, 0, 0]


def with_a_tiny_layer():
    """Shared layers of 9, 6,144 and 1,024 weights."""
    return nn.Sequential(nn.Conv2d(3, 3, 1), *h.mlp())


@pytest.mark.parametrize("method", [GRAPA, IsolatedPackNet, H2, GrowBrain, Partition])
def test_small_layers_are_spared(method):
    strategy = h.trained(h.two_tasks(), with_a_tiny_layer(), method, router=False)
    first, second = (strategy.model.export(task)[0].weight for task in range(2))
    assert (first != second).all() and (first * second).all()
    assert "0.weight" not in {vote.layer for vote in strategy.records[1].votes}
    owned, rate = (
        strategy.model.usage().tasks[0].owned_by_layer,
        strategy.records[0].rate,
    )
    total = owned["2.weight"] + owned["4.weight"]
    assert total + 9 == pytest.approx((1 - rate) * 7177, abs=2)
    by_roots = total * 1024**0.5 / (1024**0.5 + 6144**0.5)
    assert owned["4.weight"] == pytest.approx(
        min(by_roots, 1024 * (1 - rate**2)), abs=1
    )


def test_a_private_layer_starts_from_the_previous_tasks():
    benchmark = h.two_tasks()
    strategy = h.make(h.quick, with_a_tiny_layer(), router=False)
    strategy.train(benchmark.train_stream[0])
    still = h.make(h.quick, strategy.model, partial(h.sgd, lr=0))
    still.train(benchmark.train_stream[1])
    assert torch.equal(*(still.model.export(task)[0].weight for task in range(2)))


def test_private_layers_do_not_use_up_a_long_streams_room():
    net = nn.Sequential(*h.mlp()[:3], nn.Linear(32, 7), nn.Linear(7, 2))
    options = {"allocation": FixedRate(0.75), "router": False, "train_epochs": 1}
    usage = h.trained(h.toy([(0, 1)] * 10, count=16), net, **options).model.usage()
    assert 1 - usage.used_fraction == pytest.approx(0.75**10, abs=0.003)


def test_one_view_has_no_private_layers_and_one_rate():
    options = {"expected_tasks": 4, "shared_head": False}
    benchmark = h.toy([(0, 1)], count=16)
    usage = h.trained(
        benchmark, with_a_tiny_layer(), PackNetStar, **options
    ).model.usage()
    assert list(usage.tasks[0].owned_by_layer.values()) == [2, 1536, 256]


class Epochs(SupervisedPlugin):
    def __init__(self):
        self.seen = []

    def after_training_epoch(self, strategy, **kwargs):
        dense = min(strategy.model.keep_ratios().values()) == 1
        self.seen.append((len(strategy.adapted_dataset), dense))


def test_a_tenth_is_held_out_until_the_last_third():
    epochs = Epochs()
    h.trained(
        h.toy([(0, 1)], count=100), method=GRAPA, train_epochs=6, plugins=[epochs]
    )
    assert epochs.seen == [(90, True)] * 4 + [(100, False)] * 2


def test_one_epoch_is_still_pruned_retrained_and_frozen():
    benchmark = h.toy([(0, 1, 2)])
    strategy = h.trained(benchmark, train_epochs=1)
    assert strategy.model.usage().used_fraction == pytest.approx(0.4, abs=1e-3)
    assert strategy.records[0].extra_steps == 2
    assert h.accuracy(strategy.model, benchmark, 0) > 0.9


class Meddler(AllocationPolicy):
    holds_out = True

    def __init__(self, meddles):
        self.meddles = meddles

    def choose(self, trial):
        if self.meddles:
            trial.prune(0.99)
            trial.fit(2)
            trial.gradients()
            torch.rand(3)
        return 0.5


def test_nothing_done_to_a_trial_reaches_the_task():
    benchmark = h.two_tasks()
    models = [h.trained(benchmark, allocation=Meddler(m)).model for m in (True, False)]
    assert h.same_logits(*models, benchmark)
