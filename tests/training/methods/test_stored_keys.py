"""The names and keys in users' files. A change here needs a migration."""

import pytest

from avalanche_isolation import AdaptCLPlugin, RoutedAdaptCLPlugin, allocation, reuse
from avalanche_isolation.subnets import Gate
from avalanche_isolation.subnets.io import files
from avalanche_isolation.training import IsolatingStrategy, IsolationPlugin, baselines
from avalanche_isolation.training.methods.growbrain import GeneratedGates
from avalanche_isolation.training.methods.h2 import FisherVote
from avalanche_isolation.training.methods.wsn import WinningScores
from tests import helpers as h
from tests.formats import runs

POLICIES = {
    "A2CSearch": allocation.A2CSearch,
    "Bisection": allocation.Bisection,
    "FisherVote": FisherVote,
    "FixedRate": allocation.FixedRate,
    "FrozenBase": allocation.FrozenBase,
    "GeneratedGates": GeneratedGates,
    "GradientVote": reuse.GradientVote,
    "GradualPruning": allocation.GradualPruning,
    "Grafting": reuse.Grafting,
    "LearnedReuse": reuse.LearnedReuse,
    "LinearDecay": allocation.LinearDecay,
    "RandomReuse": reuse.RandomReuse,
    "RandomSearch": allocation.RandomSearch,
    "ReuseAll": reuse.ReuseAll,
    "ReuseNone": reuse.ReuseNone,
    "RisingThresholds": AdaptCLPlugin(variant="released").allocation,
    "ScheduledThresholds": RoutedAdaptCLPlugin().allocation,
    "Thresholds": AdaptCLPlugin().allocation,
    "WinningScores": WinningScores,
}
#: For each gate of a method: the prefixes of its tensors, and its attributes.
GATES = {
    "GRAPAPlus": [("", "steps targets"), ("registered", "peak")],
    "RoutedAdaptCL": [("registered", "steps"), ("registered", "peak")],
    "Graft": [("scores threshold", "pace rate share steps")],
}
PREFIXES = {"LoRA": "down up", "Piggyback": "scores", "SupSup": "scores"}


def test_policies_keep_their_names_and_a_subclass_has_its_own():
    class Mine(reuse.Grafting):
        pass

    assert [policy.stored_name for policy in POLICIES.values()] == list(POLICIES)
    assert Mine().stored_name == "Mine"


def test_baselines_keep_their_names():
    names = ["FairEWC", "FairLwF", "FairPackNet", "FineTuning", "Independent", "Joint"]
    assert [getattr(baselines, name)._stored_name for name in names] == names


def gates_in(tree):
    """The saved gates, wherever a run keeps them."""
    if not isinstance(tree, dict):
        return None
    return tree.get("gates") or next(filter(None, map(gates_in, tree.values())), None)


def saved_gates(strategy, path):
    strategy.train(runs.online_batches()[: runs.SAVED_AFTER])
    strategy.save(path)
    return gates_in(files.read(path)["run"])


def prefixes(keys):
    return " ".join(sorted({key.partition(".")[0] for key in keys}))


@pytest.mark.parametrize("method", [*GATES, *PREFIXES])
def test_the_gates_of_an_open_task_keep_their_keys(method, tmp_path):
    gates = saved_gates(runs.online_strategy(method), tmp_path / "run")
    found = [(prefixes(g["tensors"]), prefixes(g["attributes"])) for g in gates]
    if method in GATES:
        assert found == GATES[method]
    else:
        assert [tensors for tensors, _ in found] == [PREFIXES[method]]


class Counting(Gate):
    def __init__(self):
        super().__init__()
        self.count = 0

    def step(self, layers, step):
        self.count += 1


class Renamed(Counting):
    stored_attributes = {"steps": "count"}  # noqa: RUF012


@pytest.mark.parametrize(("kind", "key"), [(Counting, "count"), (Renamed, "steps")])
def test_a_users_gate_comes_back_with_its_attributes(kind, key, tmp_path):
    class Policy(reuse.ReuseAll):
        def gate(self, trial):
            self.newest = kind()
            return self.newest

    def strategy(policy):
        plugin = IsolationPlugin(reuse=policy, allocation=allocation.FrozenBase())
        options = {"isolation": plugin, "train_epochs": 1, "train_mb_size": 32}
        return h.make(IsolatingStrategy, h.mlp(12, 24), **options)

    first, second = Policy(), Policy()
    (saved,) = saved_gates(strategy(first), tmp_path / "run")
    strategy(second).restore(tmp_path / "run")
    assert second.newest.count == first.newest.count == saved["attributes"][key] > 0
