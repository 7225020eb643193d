import copy

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_isolation import IsolationError
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import MLP, LightCNN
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

pytestmark = pytest.mark.filterwarnings("ignore:No loggers specified")


def stream(name="digits", **options):
    return named_benchmark(name, image_size=8, train_limit=320, **options)


@pytest.fixture(scope="module")
def tasks():
    return stream()


def make(kind, optimizer=torch.optim.Adam, network=None, **options):
    torch.manual_seed(0)
    network = network or LightCNN(8, image_size=8)
    if kind is FairPackNet:
        options.setdefault("expected_tasks", 3)
    options = {"train_epochs": 3, "train_mb_size": 32, "eval_mb_size": 500, **options}
    optimizer = optimizer(network.parameters(), lr=0.01)
    return kind(model=network, optimizer=optimizer, evaluator=None, **options)


def answers(strategy, benchmark, index):
    """The logits on an experience's test images, and their accuracy."""
    samples = benchmark.test_stream[index].dataset
    x, y, _ = samples.collate_fn([samples[i] for i in range(len(samples))])
    with torch.no_grad():
        logits = copy.deepcopy(strategy.model).eval()(x, index)
    return logits, (logits.argmax(1) == y).float().mean().item()


@pytest.mark.slow
def test_joint_training_mixes_all_tasks_in_each_batch(tasks):
    class Watch(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            seen.append(strategy.mb_task_id)

    seen = []
    strategy = make(Joint, plugins=[Watch()], train_epochs=6)
    strategy.train(tasks.train_stream)
    assert torch.cat(seen).bincount().tolist() == [6 * 320] * 3
    assert all(len(labels.unique()) > 1 for labels in seen)
    for index, chance in enumerate([0.1, 0.25, 0.5]):
        assert answers(strategy, tasks, index)[1] > chance + 0.15


def test_joint_training_refuses_targets_of_unequal_width():
    strategy = make(Joint, objective="regression")
    with pytest.raises(IsolationError, match="unequal numbers of outputs"):
        strategy.train(stream("digits-regression").train_stream)


def adamw_without_decay(parameters, lr):
    return torch.optim.AdamW(parameters, lr, weight_decay=0)


def sgd_with_momentum(parameters, lr):
    return torch.optim.SGD(parameters, 5 * lr, momentum=0.9)


@pytest.mark.parametrize(
    ("kind", "optimizer", "name"),
    [
        (Independent, torch.optim.AdamW, "digits"),
        (Independent, sgd_with_momentum, "digits-domains"),
        (FairPackNet, adamw_without_decay, "digits"),
        (FairPackNet, sgd_with_momentum, "digits-domains"),
    ],
)
def test_isolating_baselines_learn_and_keep_every_logit(kind, optimizer, name):
    benchmark = stream(name)
    strategy = make(kind, optimizer, train_epochs=6, eval_every=1)
    kept = []
    for index, experience in enumerate(benchmark.train_stream):
        strategy.train(experience, eval_streams=[benchmark.test_stream[:1]])
        logits, accuracy = answers(strategy, benchmark, index)
        assert accuracy > 0.6
        kept.append(logits)
    for index, logits in enumerate(kept):
        assert torch.equal(answers(strategy, benchmark, index)[0], logits)


@pytest.mark.parametrize("epochs", [1, 3])
def test_packnet_gives_each_task_an_equal_share(tasks, epochs):
    strategy = make(FairPackNet, train_epochs=epochs)
    strategy.train(tasks.train_stream)
    owners = strategy.model.body.hidden.task_index
    shares = owners.flatten().bincount() / owners.numel()
    assert shares.tolist() == pytest.approx([1 / 3] * 3, abs=0.002)
    with pytest.raises(IsolationError, match="all 3 experiences have been trained"):
        strategy.train(tasks.train_stream[0])


@pytest.mark.parametrize(
    ("kind", "options"), [(FairEWC, {"ewc_lambda": 1e4}), (FairLwF, {"alpha": 5})]
)
def test_regularisers_forget_less_than_fine_tuning(tasks, kind, options):
    kept = []
    for strategy in (
        make(FineTuning, network=MLP(32, image_size=8), train_epochs=6),
        make(kind, network=MLP(32, image_size=8), train_epochs=6, **options),
    ):
        strategy.train(tasks.train_stream[:2])
        kept.append(answers(strategy, tasks, 0)[1])
    assert kept[1] > kept[0] + 0.05


def test_the_teacher_of_lwf_keeps_its_statistics(tasks):
    strategy = make(FairLwF, train_epochs=1)
    strategy.train(tasks.train_stream[0])
    teacher = strategy._lwf.prev_model
    before = teacher.body.norm1.running_mean.clone()
    strategy.train(tasks.train_stream[1])
    assert torch.equal(teacher.body.norm1.running_mean, before)


@pytest.mark.parametrize(
    "kind", [FineTuning, FairLwF, FairEWC, FairPackNet, Independent]
)
def test_a_restored_run_equals_an_unbroken_one(tasks, tmp_path, kind):
    unbroken = make(kind, train_epochs=2)
    unbroken.train(tasks.train_stream[:2])
    unbroken.save(tmp_path / "run.safetensors")
    unbroken.train(tasks.train_stream[2])
    resumed = make(kind, train_epochs=2)
    resumed.restore(tmp_path / "run.safetensors")
    resumed.train(tasks.train_stream[2])
    for index in range(3):
        expected = answers(unbroken, tasks, index)[0]
        assert torch.equal(answers(resumed, tasks, index)[0], expected)


def test_another_methods_file_is_refused(tmp_path):
    make(FineTuning).save(tmp_path / "naive")
    (tmp_path / "cut").write_bytes((tmp_path / "naive").read_bytes()[:-9])
    with pytest.raises(IsolationError, match="saved by FineTuning"):
        make(FairEWC).restore(tmp_path / "naive")
    with pytest.raises(IsolationError, match="truncated"):
        make(FineTuning).restore(tmp_path / "cut")


def test_evaluating_unseen_tasks_adds_no_head(tasks):
    strategy = make(FineTuning, train_epochs=1)
    strategy.train(tasks.train_stream[0])
    strategy.eval(tasks.test_stream)
    assert list(strategy.model.heads) == ["0"]


def test_padding_never_wins_in_a_mixed_batch():
    model = TaskHeads(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9)))
    model.adaptation(h.toy([(0, 1)], count=8, shape=(4,)).train_stream[0])
    model.add(1, 5)
    nn.init.constant_(model.heads["0"].bias, -50)
    x, labels = torch.randn(6, 4), torch.tensor([0, 1] * 3)
    logits = model(x, labels)
    assert logits[::2].argmax(1).max() < 2
    assert torch.allclose(logits[1::2], model(x[1::2], 1))


def test_separate_networks_keep_the_parameter_groups(tasks):
    def two_groups(parameters, lr):
        first, *rest = parameters
        return torch.optim.SGD([{"params": rest}, {"params": [first], "lr": 0}], lr)

    strategy = make(Independent, two_groups, train_epochs=1)
    strategy.train(tasks.train_stream[:2])
    first, second = strategy.model.networks
    assert torch.equal(first.conv1.weight, second.conv1.weight)
    assert not torch.equal(first.conv2.weight, second.conv2.weight)


def test_packnet_lists_every_problem():
    with pytest.raises(IsolationError) as error:
        make(FairPackNet, torch.optim.AdamW, rate=1.5, post_prune_epochs=3)
    places = [problem.place for problem in error.value.problems]
    assert places == ["post_prune_epochs", "rate", "weight_decay"]


@pytest.mark.parametrize("kind", [FineTuning, FairEWC, FairPackNet, Independent])
def test_new_heads_join_the_groups_of_the_networks_own(kind, tasks):
    def by_shape(parameters, lr):
        parameters = list(parameters)
        groups = [[p for p in parameters if p.ndim == n] for n in (1, 2)]
        return torch.optim.Adam([{"params": group} for group in groups], lr)

    strategy = make(kind, by_shape, MLP(image_size=8))
    strategy.train(tasks.train_stream[:2])
    groups = strategy.optimizer.param_groups
    assert [{p.ndim for p in group["params"]} for group in groups] == [{1}, {2}]
    assert any(p.shape == (4,) for p in groups[0]["params"])  # The second head's bias.
