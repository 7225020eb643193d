import copy
import os
import unittest
import warnings

import numpy as np
import torch
from avalanche.benchmarks import benchmark_with_validation_stream, nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import (
    IncrementalClassifier,
    MTSimpleCNN,
    MTSimpleMLP,
    MTSlimResNet18,
    SimpleMLP,
    SlimResNet18,
    as_multitask,
)
from avalanche.training import Naive
from avalanche.training.plugins import (
    EarlyStoppingPlugin,
    EvaluationPlugin,
    EWCPlugin,
    LRSchedulerPlugin,
    LwFPlugin,
    ReplayPlugin,
)
from torch import nn
from torch.utils.data import TensorDataset

from grapa import FREE, GRAPA, A2CAgent, GRAPAModel, GRAPAPlugin, PruningEnv

DEVICE = "cuda" if os.environ.get("USE_GPU", "").lower() == "true" else "cpu"


def blobs(tasks=2, shape=(16,), samples=40, **options):
    """Tasks of two classes, each of which is a cloud around its own point."""
    centres = torch.randn(2 * tasks, *shape)
    y = torch.arange(2 * tasks).repeat(samples)
    parts = [
        TensorDataset(centres[y] + 0.3 * torch.randn(len(y), *shape), y)
        for _ in range(2)
    ]
    for part in parts:
        part.targets = y.tolist()
    options = {"task_labels": True, "shuffle": False, **options}
    return nc_benchmark(*parts, n_experiences=tasks, **options)


def mlp():
    return SimpleMLP(6, input_size=16, hidden_size=64, drop_rate=0.1)


def normalised(head):
    return nn.Sequential(
        nn.Linear(16, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), head
    )


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.02, weight_decay=0.1)


def make(network, optimizer=sgd, kind=GRAPA, **options):
    return kind(
        model=network,
        optimizer=optimizer(network.parameters()),
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
        device=DEVICE,
        **{"train_epochs": 3, "train_mb_size": 16, "eval_mb_size": 80, **options},
    )


@torch.no_grad()
def answers(model, experience):
    x, y, labels = next(iter(torch.utils.data.DataLoader(experience.dataset, 1000)))
    return model(x.to(DEVICE), labels.to(DEVICE)).cpu(), y


class GRAPATest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        warnings.filterwarnings("ignore", "No loggers")

    def learn(self, strategy, benchmark, least=0.9, evaluated=()):
        """Train every task, and check that it is learned and then never changes."""
        recorded = []
        for task, experience in enumerate(benchmark.train_stream):
            strategy.train(experience, [stream[task] for stream in evaluated] or None)
            strategy.eval(benchmark.test_stream)  # Also tasks that are still to come.
            output, y = answers(strategy.model, benchmark.test_stream[task])
            self.assertGreaterEqual((output.argmax(1) == y).float().mean(), least)
            recorded.append(output)
            for old, expected in zip(benchmark.test_stream, recorded):
                self.assertTrue(answers(strategy.model, old)[0].equal(expected))
        for layer in strategy.model.layers:  # Every task was pruned.
            self.assertEqual(layer.owner.unique().tolist(), [FREE, *range(task + 1)])

    def test_old_tasks_are_exact_under_momentum_and_weight_decay(self):
        networks = {
            "SimpleMLP": mlp,
            "MTSimpleMLP": lambda: MTSimpleMLP(16, 64),
            "as_multitask": lambda: as_multitask(mlp(), "classifier"),
            "BatchNorm": lambda: normalised(nn.Linear(64, 6)),
            "growing head": lambda: normalised(IncrementalClassifier(64)),
        }
        for name, network in networks.items():
            for optimizer in sgd, adamw:
                with self.subTest(network=name, optimizer=optimizer.__name__):
                    self.learn(make(network(), optimizer), blobs(3))

    def test_old_tasks_are_exact_in_convolutional_networks(self):
        networks = {
            "MTSimpleCNN": MTSimpleCNN(),
            "SlimResNet18": SlimResNet18(4, nf=4),
            "MTSlimResNet18": MTSlimResNet18(2, nf=4),
        }
        for name, network in networks.items():
            with self.subTest(network=name):
                benchmark = blobs(shape=(3, 32, 32), samples=5)
                self.learn(make(network, adamw, train_epochs=2), benchmark, least=0)

    def test_a_task_is_frozen_as_it_was_trained(self):
        class Watch(SupervisedPlugin):
            def after_training_exp(self, strategy, **kwargs):
                self.output, _ = answers(strategy.model.eval(), strategy.experience)

        watch = Watch()
        strategy = make(mlp(), plugins=[watch])
        for experience in blobs(3).train_stream:
            strategy.train(experience)
            self.assertTrue(answers(strategy.model, experience)[0].equal(watch.output))

    def test_a_norm_is_frozen_with_the_statistics_of_the_final_weights(self):
        network = normalised(nn.Linear(64, 4))
        experience = blobs().train_stream[0]
        make(network).train(experience)
        x = torch.stack([sample[0] for sample in experience.dataset]).to(DEVICE)
        torch.testing.assert_close(network[1].running_mean, network[0](x).mean(0))
        self.assertEqual(network[1].momentum, 0.1)

    def test_the_vote_reuses_what_agrees_in_most_epochs(self):
        benchmark, strategy = blobs(), make(mlp())
        strategy.train(benchmark.train_stream[0])
        reused = []
        for sign in 1, -1, 0:
            twin = copy.deepcopy(strategy)
            (layer,) = twin.model.layers
            layer.gradient *= sign
            torch.manual_seed(0)
            twin.train(benchmark.train_stream[1])
            reused.append(0 in twin.model.tasks[1]["owners"][layer.name])
            self.assertEqual(
                reused[-1], np.median(twin.grapa.cosines[1][layer.name]) > 0
            )
        self.assertIn(reused, ([True, False, False], [False, True, False]))

    def test_the_best_rewarded_rate_is_applied(self):
        strategy = make(mlp())
        strategy.train(blobs().train_stream[0])
        best = max(strategy.grapa.probes[0], key=lambda probe: probe.reward)
        free = (strategy.model.layers[0].owner == FREE).float().mean()
        self.assertAlmostEqual(float(free), best.rate, places=2)

    def test_pruning_spares_small_layers(self):
        sizes = (2, 4), (4, 100), (100, 64), (64, 2)
        model = GRAPAModel(nn.Sequential(*(nn.Linear(*size) for size in sizes)))
        model.prune(0.9)
        self.assertEqual(model.tiny, {"0.weight": 8})
        # A tenth of 6,808 less those 8 is 673. The small layer's 19% is its limit.
        self.assertEqual([int(a.trained.sum()) for a in model.layers], [75, 598])

    def test_rewards_and_the_early_exit(self):
        env = PruningEnv(lambda rate: 0.8 * (1 - rate), 0.8, [0, 0, 0], 5, 1.5)
        env.reset()
        steps = [env.step([rate]) for rate in (0.5, 0.25, 0.1, 0.1, 0.1, 0.1)]
        self.assertEqual(steps[0][1], -1)
        self.assertAlmostEqual(steps[1][1], 0.75**5 * 0.25**1.5)
        self.assertEqual([step[2] for step in steps], [False] * 5 + [True])

    def test_the_agent_learns_where_the_reward_is(self):
        env = PruningEnv(lambda rate: float(rate < 0.3), 1, [0, 0, 0], 5, 1.5)
        agent, rates = A2CAgent(), []
        for _ in range(20):
            agent.run_episode(env)
            rates += [probe.rate for probe in env.probes]
        self.assertLess(np.median(rates[-50:]), 0.3)

    def test_one_epoch_is_still_pruned_and_retrained(self):
        self.learn(make(mlp(), train_epochs=1), blobs(samples=100))

    def test_periodic_evaluation_and_early_stopping(self):
        # It stops before pruning, after it, and not at all.
        for patience, epochs in (1, range(1, 4)), (4, range(4, 7)), (9, [7]):
            for network in mlp(), MTSimpleMLP(16, 64):
                with self.subTest(patience=patience, network=type(network).__name__):
                    benchmark = benchmark_with_validation_stream(blobs(), 0.2, seed=0)
                    plugins = [EarlyStoppingPlugin(patience, "valid_stream")]
                    options = {"train_epochs": 7, "post_prune_epochs": 4}
                    strategy = make(network, plugins=plugins, eval_every=1, **options)
                    self.learn(strategy, benchmark, evaluated=[benchmark.valid_stream])
                    self.assertIn(strategy.clock.train_exp_epochs, epochs)

    def test_other_plugins_run_and_their_list_is_left_alone(self):
        plugins = [LwFPlugin(), EWCPlugin(0.1)]
        strategy = make(mlp(), plugins=plugins)
        schedule = torch.optim.lr_scheduler.StepLR(strategy.optimizer, 1, 0.5)
        strategy.plugins.insert(
            0, LRSchedulerPlugin(schedule, reset_lr=False, first_exp_only=True)
        )
        self.learn(strategy, blobs())
        self.assertEqual(len(plugins), 2)
        self.assertEqual(len(plugins[1].importances), 2)
        self.assertEqual(strategy.optimizer.param_groups[0]["lr"], 0.1 / 8)

    def test_the_plugin_goes_on_from_a_state_dict(self):
        benchmark, first, model = blobs(3), make(mlp()), GRAPAModel(mlp())
        first.train(benchmark.train_stream[:2])
        model.load_state_dict(first.model.state_dict())
        make(model, kind=Naive, plugins=[GRAPAPlugin()]).train(
            benchmark.train_stream[2]
        )
        self.assertEqual(
            [list(m.tasks) for m in (first.model, model)], [[0, 1], [0, 1, 2]]
        )
        for old in benchmark.test_stream[:2]:
            self.assertTrue(answers(model, old)[0].equal(answers(first.model, old)[0]))

    def test_a_task_that_diverged_can_be_trained_again(self):
        benchmark, strategy = blobs(), make(MTSimpleMLP(16, 64))
        strategy.optimizer.param_groups[0]["lr"] = 1e30
        with self.assertRaisesRegex(ValueError, "Lower the learning rate"):
            strategy.train(benchmark.train_stream[0])
        strategy.optimizer.param_groups[0]["lr"] = 0.1
        self.learn(strategy, benchmark)

    def test_refusals(self):
        def train(strategy, **options):
            strategy.train(blobs(**options).train_stream)

        lazy = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 2))
        norm = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        narrow = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 4))
        cases = {
            "return_task_id": lambda: train(make(mlp()), task_labels=False),
            "remove any replay": lambda: train(make(mlp(), plugins=[ReplayPlugin()])),
            "than train_epochs": lambda: train(make(mlp(), post_prune_epochs=3)),
            "wider network": lambda: train(make(narrow), shape=(1,)),
            "GRAPAModel": lambda: train(
                make(mlp(), kind=Naive, plugins=[GRAPAPlugin()])
            ),
            "0.weight, which is lazy": lambda: make(lazy),
            "spectral norm": lambda: make(nn.Sequential(norm, nn.Linear(4, 2))),
            "below the head": lambda: make(nn.Sequential(nn.Linear(4, 2))),
            "not be negative": lambda: make(mlp(), beta=-1),
        }
        for message, case in cases.items():
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                case()


if __name__ == "__main__":
    unittest.main()
