"""Faults of Avalanche that this package works around, as reproductions for upstream.

They were seen in avalanche-lib 0.6.0 with PyTorch 2.14.1. This file needs only
Avalanche and pytest. **Each test asserts the wrong behaviour**, so it fails when a
release of Avalanche fixes the fault. Then remove the test and our workaround.

One more fault cannot be shown without Apple hardware. Avalanche copies batches with
``non_blocking=True``, which on MPS may read memory that is already freed (PyTorch issue
139550). Our strategies use a blocking copy there.
"""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    benchmark_with_validation_stream,
    nc_benchmark,
)
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.checkpointing import save_checkpoint
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import (
    MAC,
    CumulativeAccuracy,
    StreamConfusionMatrix,
    StreamForgetting,
    TopkAccuracy,
    WandBStreamConfusionMatrix,
    accuracy_metrics,
    class_accuracy_metrics,
)
from avalanche.evaluation.metrics.mean_scores import PerClassMeanScores
from avalanche.models import MTSimpleMLP, MultiHeadClassifier
from avalanche.models.packnet import PackNetModel
from avalanche.training import EWC, LwF, Naive, PackNet
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin
from torch import nn

# Some faults depend on the versions, so the quick run on the lower bounds skips them.
pytestmark = pytest.mark.slow

x = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
y = torch.arange(256) % 4
data = torch.utils.data.TensorDataset(x, y)
data.targets = y.tolist()


def two_tasks(**options):
    labels = {"task_labels": True, "class_ids_from_zero_in_each_exp": True}
    return nc_benchmark(data, data, 2, seed=0, **labels, **options)


@pytest.fixture
def benchmark():
    torch.manual_seed(0)
    return two_tasks()


def make(kind, net, optimizer=torch.optim.SGD, decay=0.0, **options):
    optimizer = optimizer(net.parameters(), lr=0.1, weight_decay=decay)
    options = {"train_mb_size": 32, "train_epochs": 2, "evaluator": None} | options
    loss = nn.CrossEntropyLoss()
    return kind(model=net, optimizer=optimizer, criterion=loss, **options)


def packnet(bias=True, **options):
    net = nn.Sequential(nn.Linear(8, 16, bias=bias), nn.ReLU(), nn.Linear(16, 2))
    options |= {"post_prune_epochs": 1, "prune_proportion": 0.5}
    return make(PackNet, PackNetModel(net), **options)


class Epochs(SupervisedPlugin):
    count = 0

    def after_training_epoch(self, strategy, **kwargs):
        self.count += 1


# The training loop


def test_a_stop_in_the_last_epoch_skips_the_next_experience(benchmark):
    """Avalanche clears the flag only when another epoch would start.

    ``IsolationPlugin`` clears it before each experience.
    """

    class StopLate(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            if strategy.clock.train_exp_counter == 0:
                strategy.stop_training()

    epochs = Epochs()
    plugins = [StopLate(), epochs]
    strategy = make(Naive, nn.Linear(8, 2), train_epochs=1, plugins=plugins)
    strategy.train(benchmark.train_stream)
    assert epochs.count == 1  # Expected: 2.


def test_strategies_append_to_the_callers_list_of_plugins():
    """A list that is used twice carries one method into the next. Ours copy it."""
    plugins = [Epochs()]
    make(EWC, nn.Linear(8, 2), ewc_lambda=1, plugins=plugins)
    assert len(plugins) > 1  # Expected: 1.


def test_early_stopping_watches_the_last_matching_metric(benchmark):
    """That may be another task's.

    We narrow it to the task in training, and clear older values for each task and
    after pruning.
    """
    stopper = EarlyStoppingPlugin(1, "test_stream", metric_name="Top1_Acc_Exp")
    evaluator = EvaluationPlugin(accuracy_metrics(experience=True), loggers=[])
    strategy = make(Naive, nn.Linear(8, 2), plugins=[stopper], evaluator=evaluator)
    own, other = strategy.eval(benchmark.test_stream).values()
    strategy.train(benchmark.train_stream[0])
    assert stopper.best_val == other != own  # Expected: own.


def test_a_new_head_fails_if_weights_and_biases_are_in_separate_groups(benchmark):
    """They are when biases get no weight decay.

    Our baselines first put a new head in the groups of the network's own head, and the
    isolation methods keep that head's name.
    """
    net = MTSimpleMLP(8, 16)
    strategy = make(Naive, net)
    groups = [{"params": [p for p in net.parameters() if p.ndim == n]} for n in (1, 2)]
    strategy.optimizer = torch.optim.SGD(groups, lr=0.1)
    with pytest.raises(AttributeError, match="No unique group"):
        strategy.train(benchmark.train_stream)


def test_save_checkpoint_cannot_pickle_a_plain_strategy(benchmark, tmp_path):
    """It also writes in place, and loading runs the file's code.

    Our checkpoints are safetensors files, written atomically.
    """
    strategy = make(Naive, nn.Linear(8, 2))
    strategy.train(benchmark.train_stream[0])
    with pytest.raises(Exception, match="pickle"):
        save_checkpoint(strategy, tmp_path / "checkpoint.pkl")


def test_train_ignores_collate_fn(benchmark):
    """It ignores ``sampler`` too.

    Our strategies use both, and our plugins refuse them in Avalanche's strategies.
    """
    calls = []
    strategy = make(Naive, nn.Linear(8, 2))
    strategy.train(benchmark.train_stream[0], collate_fn=calls.append)
    assert not calls  # Expected: one for each batch.


# Heads and streams


def test_multi_head_classifier_pads_a_narrow_head_with_0():
    """That beats negative logits, so a mixed batch can predict a class its task lacks.

    We pad logits with -10,000, and regression outputs with NaN.
    """
    heads = MultiHeadClassifier(8, initial_out_features=1)
    for experience in two_tasks(per_exp_classes={0: 1, 1: 3}).train_stream:
        heads.adaptation(experience)
    nn.init.constant_(heads.classifiers["0"].classifier.bias, -100)
    assert heads(x[:2], torch.tensor([0, 1]))[0].argmax() > 0  # Expected: class 0.


def test_evaluating_changes_the_model_and_the_random_state(benchmark):
    """So a run's result depends on how often it is evaluated.

    Our evaluation adapts nothing, and restores the random state.
    """
    net = MTSimpleMLP(8, 16)
    state = torch.get_rng_state()
    make(Naive, net).eval(benchmark.test_stream)
    assert len(net.classifier.classifiers) == 2  # Expected: 1.
    assert not torch.equal(state, torch.get_rng_state())


def test_the_validation_split_drops_the_task_labels_of_its_experiences(benchmark):
    """We read labels from the batch, and our own ``validation`` option keeps them."""
    split = benchmark_with_validation_stream(benchmark, 0.2)
    assert benchmark.train_stream[1].task_labels == [1]
    assert not hasattr(split.train_stream[1], "task_labels")  # Expected: [1].


# Metrics. docs/metrics.md says how each behaves with an isolated model.


def test_top_k_accuracy_fails_on_a_head_with_fewer_than_k_outputs():
    """We pad the logits."""
    with pytest.raises(ValueError):
        TopkAccuracy(3).update(x[:4, :2], y[:4] % 2, 0)  # Expected: an accuracy of 1.


def test_forgetting_is_0_when_it_was_never_measured(benchmark):
    """We report NaN."""
    evaluator = EvaluationPlugin(StreamForgetting(), loggers=[])
    strategy = make(Naive, nn.Linear(8, 2), evaluator=evaluator)
    strategy.train(benchmark.train_stream)
    assert list(strategy.eval(benchmark.test_stream).values()) == [0]  # Expected: none.


def test_class_accuracy_fails_on_a_stream_without_task_labels():
    """So do AMCA and label counts. We count such samples as task 0."""
    unlabelled = benchmark_from_datasets(test=[AvalancheDataset([data])])
    evaluator = EvaluationPlugin(class_accuracy_metrics(stream=True), loggers=[])
    with pytest.raises(AssertionError):
        make(Naive, nn.Linear(8, 4), evaluator=evaluator).eval(unlabelled.test_stream)


def test_mean_scores_and_cumulative_accuracy_fail_on_a_head_that_lacks_a_class():
    """The head of an earlier task does. We pad the logits.

    Mean scores then leave such samples out, and cumulative accuracy counts them wrong.
    """
    with pytest.raises(IndexError):
        PerClassMeanScores().update(x[:4, :2], y[:4])
    with pytest.raises((IndexError, RuntimeError)):
        CumulativeAccuracy().update({0: {0, 1, 2, 3}}, x[:4, :2], y[:4])


def test_the_wandb_confusion_matrix_fails_on_heads_of_different_widths():
    """We pad them."""
    matrix = WandBStreamConfusionMatrix()
    for width in 2, 3:
        matrix.update(x[:4, :width], y[:4] % 2)
    with pytest.raises(RuntimeError, match="Sizes of tensors"):
        matrix.result()


def test_the_confusion_matrix_draws_a_class_once_for_each_task_with_its_id(benchmark):
    """We list each class once."""
    drawn = StreamConfusionMatrix()._get_display_class_order
    order = drawn(torch.eye(2), SimpleNamespace(experience=benchmark.train_stream[0]))
    assert sorted(order) == [0, 0, 1, 1]  # Expected: [0, 1].


def test_mac_counts_only_the_layers_that_are_registered_in_the_model():
    """So it gives 0 for a model that answers with a copy, as ``IsolatedModel`` does.

    We count on the subnetwork that answers.
    """
    net, counter = nn.Module(), MAC()
    net.forward = partial(nn.Module.__call__, nn.Linear(8, 2))
    counter.update(net, x[:1])
    assert counter.result() == 0  # Expected: 16.


# LwF, EWC and PackNet. docs/baselines.md says what we do about these.


def test_the_teacher_of_lwf_runs_in_training_mode(benchmark):
    """So the new task's batches rewrite its BatchNorm statistics."""
    net = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 2))
    strategy = make(LwF, net, alpha=1, temperature=2)
    strategy.train(benchmark.train_stream[0])
    assert strategy.plugins[0].lwf.prev_model.training  # Expected: evaluation mode.


def test_the_fisher_information_of_ewc_shrinks_as_batches_grow(benchmark):
    """It squares a batch's mean gradient, and not each sample's gradient."""

    def fisher(size):
        torch.manual_seed(0)
        strategy = make(EWC, nn.Linear(8, 2), ewc_lambda=1, train_mb_size=size)
        strategy.optimizer.param_groups[0]["lr"] = 0
        strategy.train(benchmark.train_stream[0])
        return strategy.plugins[0].importances[0]["weight"].data.sum()

    assert fisher(1) > 10 * fisher(32)  # Expected: equal.


def test_packnet_never_calls_the_users_plugins(benchmark):
    """It nests their list inside its own."""
    epochs = Epochs()
    packnet(plugins=[epochs]).train(benchmark.train_stream[0])
    assert epochs.count == 0  # Expected: 2.


def test_packnet_forgets_under_weight_decay(benchmark):
    """It masks gradients, but weight decay moves a weight that has no gradient."""
    first, second = benchmark.train_stream
    strategy, task = packnet(decay=0.1), torch.zeros(len(x), dtype=torch.long)
    strategy.train(first)
    before = strategy.model(x, task)
    strategy.train(second)
    assert not torch.allclose(strategy.model(x, task), before)  # Expected: equal.


def test_packnet_fails_with_adamw(benchmark):
    """It passes the optimizer's defaults back to the constructor."""
    with pytest.raises(TypeError, match="decoupled_weight_decay"):
        packnet(optimizer=torch.optim.AdamW).train(benchmark.train_stream)


def test_packnet_fails_on_a_layer_without_a_bias(benchmark):
    with pytest.raises(AttributeError):
        packnet(bias=False).train(benchmark.train_stream)
