"""The baselines take the networks and data that the isolation methods take."""

import inspect
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import LRSchedulerPlugin
from avalanche.training.plugins.evaluation import default_evaluator
from torch import nn
from torch.nn import functional as F

from avalanche_isolation import IsolatedModel, IsolationError
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import MLP
from avalanche_isolation.training import NormCalibrationPlugin
from avalanche_isolation.training.baselines import (
    FairEWC,
    FairLwF,
    FairPackNet,
    FineTuning,
    Independent,
    Joint,
    TaskHeads,
)
from tests import helpers as h
from tests import zoo
from tests.formats import samples
from tests.models import test_structures as structures
from tests.subnets import test_heads as heads
from tests.subnets import test_objectives as objectives

pytestmark = pytest.mark.slow
ALL = [FineTuning, FairLwF, FairEWC, FairPackNet, Independent]


def make(kind, net, lr=1e-2, **options):
    if kind is FairPackNet:
        options.setdefault("expected_tasks", 2)
    return h.make(kind, net, lambda n: torch.optim.Adam(n.parameters(), lr), **options)


def same_logits(one, other, benchmark):
    return h.same_logits(one.model.eval(), other.model.eval(), benchmark)


@pytest.mark.parametrize("kind", [FairLwF, FairPackNet, Independent])
@pytest.mark.parametrize("name", heads.GROWING)
def test_any_head_grows_and_shrinks(kind, name, tmp_path):
    benchmark = h.toy([(0, 1, 2), (1, 6)], count=48)
    strategy, again = (make(kind, heads.with_head(heads.GROWING[name])) for _ in "ab")
    strategy.train(benchmark.train_stream[0])
    first = h.logits(strategy.model.eval(), benchmark, 0)
    assert h.accuracy(strategy.model, benchmark, 0) > 0.9
    strategy.train(benchmark.train_stream[1])
    second = h.logits(strategy.model.eval(), benchmark, 1)
    assert h.accuracy(strategy.model, benchmark, 1) > 0.9
    assert (first.shape[1], second.shape[1]) == (3, 7)
    assert kind is FairLwF or torch.equal(h.logits(strategy.model, benchmark, 0), first)
    strategy.save(tmp_path / "run")
    again.restore(tmp_path / "run")
    assert same_logits(again, strategy, benchmark)


def test_what_follows_the_head_is_applied_to_the_logits():
    model = TaskHeads(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9), nn.LogSoftmax(1)))
    model.adaptation(h.toy([(0, 1, 2)], count=8, shape=(4,)).train_stream[0])
    x = torch.randn(5, 4)
    expected = model.heads["0"](model.body[0](x)).log_softmax(1)
    assert torch.equal(model(x, 0), expected)
    assert torch.equal(model(x, None)[0], expected)


def test_the_remedies_for_a_head_work():
    benchmark = h.toy([(0, 6)], count=32, shape=(6,))
    with pytest.raises(IsolationError, match=r"put it in an nn\.Sequential"):
        make(FineTuning, nn.Linear(6, 2))
    strategy = make(FineTuning, nn.Sequential(nn.Linear(6, 2)), lr=0.1)
    h.check_no_forgetting(strategy, benchmark)

    benchmark = h.toy([(0, 6)], count=32)
    strategy = make(FineTuning, heads.with_head(heads.Pooled))
    with pytest.raises(IsolationError, match="build it with an output for every class"):
        strategy.train(benchmark.train_stream)
    strategy = make(FineTuning, heads.with_head(lambda: heads.Pooled(7)))
    h.check_no_forgetting(strategy, benchmark)

    strategy = make(FineTuning, heads.with_head(heads.Transposed))
    with pytest.raises(IsolationError, match="train on an experience before"):
        strategy.model.add(1, 2)
    h.check_no_forgetting(strategy, benchmark)
    strategy.model.add(1, 2)
    assert strategy.model.heads["1"].prototypes.shape == (32, 2)


class Words(nn.Module):
    """It takes named inputs, reads a layer's weight, and returns an object."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.mix = nn.Embedding(40, 16), nn.Linear(16, 16)
        self.out = nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None].to(self.mix.weight.dtype)
        hidden = self.mix((self.words(input_ids) * mask).sum(1) / mask.sum(1)).tanh()
        return SimpleNamespace(logits=self.out(hidden), hidden=hidden)


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in ALL), (FairLwF, {"shared_head": True, "alpha": 0.1})],
)
def test_a_collate_fn_dict_batches_and_output_objects_work(kind, options):
    def criterion(output, y):
        sizes.add(output.hidden.shape[1])
        return F.cross_entropy(output.logits, y)

    benchmark, sizes = structures.sentences(as_tuple=True), set()
    options = {"evaluator": h.evaluator(accuracy_metrics(stream=True)), **options}
    strategy = make(kind, Words(), 3e-2, criterion=criterion, train_epochs=5, **options)
    strategy.train(benchmark.train_stream, collate_fn=structures.padded)
    results = strategy.eval(benchmark.test_stream[1], collate_fn=structures.padded)
    assert min(results.values()) > 0.9
    assert sizes == {16}


@pytest.mark.parametrize(
    ("kind", "objective"),
    [
        (FairEWC, "regression"),
        (FineTuning, "multilabel"),
        (FairPackNet, "segmentation"),
        (Independent, "segmentation"),
    ],
)
def test_other_objectives_are_learned_and_scored(kind, objective):
    benchmark = objectives.stream(*(objectives.task(objective, i, 96) for i in (0, 1)))
    torch.manual_seed(0)
    options = {"objective": objective, "evaluator": default_evaluator}
    strategy = make(kind, objectives.network(objective), train_epochs=5, **options)
    strategy.train(benchmark.train_stream[1])
    results = strategy.eval(benchmark.test_stream)  # Task 0 has no head yet.
    x, y = structures.batch(benchmark.test_stream[1])[:2]
    score = strategy.objective.score(strategy.model.eval()(x, 1), y).item()
    assert score > 0.7
    scores = [v for key, v in results.items() if "Exp001" in key and "Loss" not in key]
    assert scores == [pytest.approx(score, abs=1e-4)]


def test_joint_training_finds_its_head_on_the_users_batches():
    benchmark = structures.sentences(as_tuple=True)
    strategy = make(Joint, Words(), train_epochs=1)
    strategy.train(benchmark.train_stream, collate_fn=structures.padded)
    assert list(strategy.model.heads) == ["0", "1"]


def test_lwf_refuses_what_it_cannot_distil():
    with pytest.raises(IsolationError, match="only classification"):
        make(FairLwF, h.mlp(), objective="regression")


@pytest.mark.parametrize("kind", ALL)
def test_a_last_batch_of_one_sample_trains_under_batchnorm(kind):
    benchmark = h.two_tasks(count=33)
    strategy = make(kind, h.cnn(), 3e-3)
    strategy.train(benchmark.train_stream)
    assert strategy.clock.train_iterations == 18
    assert h.accuracy(strategy.model.eval(), benchmark, 1) > 0.7


def test_measuring_the_norms_again_helps_separate_networks_on_a_short_run():
    train, test = (h.draw(0, range(4), 48, seed=seed) for seed in (0, 1))
    benchmark = h.benchmark_of(
        [(train[0] + 30, train[1])], [(test[0] + 30, test[1])], [0]
    )
    accuracies = []
    for dropped in (), NormCalibrationPlugin:
        strategy = make(Independent, h.cnn(), train_epochs=2)
        strategy.plugins = [p for p in strategy.plugins if not isinstance(p, dropped)]
        strategy.train(benchmark.train_stream)
        accuracies.append(h.accuracy(strategy.model.eval(), benchmark, 0))
    assert accuracies[0] > accuracies[1] + 0.3


def test_packnet_measures_its_norms_after_its_last_pruning():
    benchmark = h.toy([(0, 1)], count=16)
    strategy = make(FairPackNet, h.cnn(), train_epochs=1, rate=0.9)
    strategy.train(benchmark.train_stream)
    body, x = strategy.model.body, h.tensors(benchmark.train_stream[0])[0]
    torch.testing.assert_close(body[1].running_mean, body[0](x).mean((0, 2, 3)))


def test_ewc_switches_cudnn_off_for_the_fisher_pass_of_a_recurrent_network():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.out = nn.GRU(4, 4, batch_first=True), nn.Linear(4, 2)

        def forward(self, x):
            if torch.is_grad_enabled():
                seen.add((self.training, torch.backends.cudnn.enabled))
            return self.out(self.rnn(x)[0][:, -1])

    seen, benchmark = set(), h.toy([(0, 1)], count=16, shape=(3, 4))
    make(FairEWC, Recurrent(), train_epochs=1).train(benchmark.train_stream)
    assert seen == {(True, True), (False, False)}


def test_a_baseline_that_diverges_says_so():
    class Spoil(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            strategy.loss = strategy.loss * torch.nan

    strategy = make(FineTuning, h.mlp(), plugins=[Spoil()])
    with pytest.raises(IsolationError, match="NaN or infinite in experience 0"):
        strategy.train(h.two_tasks(count=16).train_stream)
    assert strategy.clock.train_iterations == 1


def test_a_single_head_takes_any_targets_under_the_users_own_loss():
    sizes = {"image_size": 8, "train_limit": 16, "test_limit": 8}
    experience = named_benchmark("digits-regression", **sizes).train_stream[0]
    net = MLP(8, image_size=8, num_classes=1)
    strategy = make(FineTuning, net, shared_head=True, criterion=nn.L1Loss())
    x, y = structures.batch(experience)[:2]
    before = F.l1_loss(net(x), y)
    strategy.train(experience)
    assert F.l1_loss(net(x), y) < before


def test_a_checkpoint_holds_every_random_stream_and_the_schedule(tmp_path):
    def build():
        strategy = make(FineTuning, h.mlp())
        schedule = torch.optim.lr_scheduler.ExponentialLR(strategy.optimizer, 0.5)
        strategy.plugins.append(LRSchedulerPlugin(schedule, False, False))
        return strategy

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    first, second = build(), build()
    first.train(h.two_tasks(count=16).train_stream[0])
    first.save(tmp_path / "run")
    expected = draws()
    second.restore(tmp_path / "run")
    assert draws() == expected
    assert second.optimizer.param_groups[0]["lr"] == 1e-2 / 8


def test_a_file_of_another_kind_or_network_is_refused(tmp_path):
    h.trained(h.toy([(0, 1)], count=16), h.mlp(), router=False).save(tmp_path / "ours")
    with pytest.raises(IsolationError, match="it holds an isolated model"):
        make(FineTuning, h.mlp()).restore(tmp_path / "ours")
    make(FineTuning, h.mlp()).save(tmp_path / "naive")
    with pytest.raises(IsolationError, match="does not fit this network"):
        make(FineTuning, h.mlp(width=8)).restore(tmp_path / "naive")
    with pytest.raises(IsolationError, match="baseline"):
        IsolatedModel.load(tmp_path / "naive", h.mlp())


def test_a_metric_that_needs_classes_is_refused_for_regression():
    accuracy = h.evaluator(accuracy_metrics(stream=True))
    with pytest.raises(IsolationError, match="StreamAccuracy: it needs a class"):
        make(FineTuning, h.mlp(), evaluator=accuracy, objective="regression")


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("name", ["bert", "vit", "timm"])
def test_library_models_go_in_as_they_are(kind, name, tmp_path):
    def build():
        torch.manual_seed(0)
        net = {"bert": structures.bert, "vit": vit, "timm": zoo.HEAVY["timm"][0]}[
            name
        ]()
        return make(kind, net, 3e-3, train_epochs=6)

    def answers(model):
        x = structures.batch(benchmark.test_stream[1])[0]
        return model.eval()(x, 1)

    benchmark = structures.sentences() if name == "bert" else h.two_tasks(count=64)
    strategy, again = build(), build()
    strategy.train(benchmark.train_stream)
    y = structures.batch(benchmark.test_stream[1])[1]
    assert (answers(strategy.model).argmax(1) == y).float().mean() > 0.8
    strategy.save(tmp_path / "run")
    again.restore(tmp_path / "run")
    assert torch.equal(answers(again.model), answers(strategy.model))


def vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, num_attention_heads=2, **sizes
    )
    return transformers.AutoModelForImageClassification.from_config(config)


def test_each_separate_network_starts_from_the_given_weights_and_trains_them_all():
    class Starts(SupervisedPlugin):
        def before_training_exp(self, strategy, **kwargs):
            starts.append(strategy.model.networks[-1][0].weight.detach().clone())

    net, starts = h.cnn(), []
    given = net[0].weight.detach().clone()
    strategy = make(Independent, net, plugins=[Starts()], train_epochs=1)
    strategy.train(h.two_tasks(count=16).train_stream)
    assert [torch.equal(start, given) for start in starts] == [True, True]
    assert all((n[0].weight != given).all() for n in strategy.model.networks)


@pytest.mark.parametrize("kind", ALL)
def test_help_shows_every_argument(kind):
    shown = inspect.signature(kind).parameters
    assert {"model", "optimizer", "head", "objective", "precision"} <= shown.keys()
    assert ":param objective:" in kind.__doc__


@pytest.mark.parametrize("version", ["first", "present"])
def test_a_restored_ewc_does_not_keep_its_file_mapped(version, tmp_path):
    """Windows cannot delete or replace a mapped file."""
    path, (one, other) = tmp_path / "run", (samples.strategy("FairEWC") for _ in "ab")
    released = Path(samples.__file__).parent / "v1" / "FairEWC.safetensors"
    one.restore(released)
    shutil.copy(released, path) if version == "first" else one.save(path)
    other.restore(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert any(value.any() for value in other._extra_state().values())
    torch.testing.assert_close(other._extra_state(), one._extra_state(), rtol=0, atol=0)
