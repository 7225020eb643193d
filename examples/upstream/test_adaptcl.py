import copy
import os
import unittest
import warnings

import torch
from avalanche.benchmarks import nc_benchmark, ni_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.models import (
    IncrementalClassifier,
    MTSimpleCNN,
    MTSimpleMLP,
    SimpleMLP,
    SlimResNet18,
    avalanche_forward,
)
from avalanche.training import Naive
from avalanche.training.plugins import (
    EarlyStoppingPlugin,
    EvaluationPlugin,
    EWCPlugin,
    LwFPlugin,
    ReplayPlugin,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from adaptcl import AdaptCL, AdaptCLPlugin, surrogate_slope

DEVICE = "cuda" if os.environ.get("USE_GPU", "").lower() == "true" else "cpu"


def clouds(count, classes, shape, samples):
    """Each of ``count`` clouds lies around its own point, and has one class."""
    cloud = torch.arange(count).repeat_interleave(samples)
    x = torch.randn(count, *shape)[cloud] + 0.3 * torch.randn(len(cloud), *shape)
    dataset = TensorDataset(x, cloud % classes)
    dataset.targets = (cloud % classes).tolist()
    return dataset


def domains(count=2, shape=(16,), samples=40):
    dataset = clouds(2 * count, 2, shape, samples)
    parts = torch.arange(len(dataset)).view(count, -1).tolist()
    return ni_benchmark(
        dataset, dataset, count, fixed_exp_assignment=parts
    ).train_stream


def tasks(shape=(16,), samples=40, task_labels=True):
    dataset = clouds(4, 4, shape, samples)
    return nc_benchmark(dataset, dataset, 2, task_labels, shuffle=False).train_stream


def mlp():
    return SimpleMLP(2, input_size=16, hidden_size=64, drop_rate=0.1)


def normalised(head):
    return nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), head)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.02, weight_decay=0.1)


def make(network, optimizer=sgd, kind=AdaptCL, **options):
    return kind(
        model=network,
        optimizer=optimizer(network.parameters()),
        evaluator=EvaluationPlugin(loggers=[]),
        device=DEVICE,
        **{"train_epochs": 6, "train_mb_size": 16, "eval_mb_size": 80, **options},
    )


@torch.no_grad()
def answers(model, experience):
    x, y, labels = next(iter(DataLoader(experience.dataset, 1000)))
    return avalanche_forward(model.eval(), x.to(DEVICE), labels.to(DEVICE)).cpu(), y


class AdaptCLTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        warnings.filterwarnings("ignore", "No loggers")

    def learn(self, strategy, stream, least=0.9):
        """Each experience is learned, and changes nothing but free weights."""
        plugin = next(p for p in strategy.plugins if isinstance(p, AdaptCLPlugin))
        for experience in stream:
            before = copy.deepcopy(strategy.model.state_dict())
            free = {name: weight.free for name, weight in plugin.weights.items()}
            strategy.train(experience)
            outputs, y = answers(strategy.model, experience)
            self.assertGreaterEqual((outputs.argmax(1) == y).float().mean(), least)
            after = strategy.model.state_dict()
            for name in before if free else ():
                if name in free:
                    old, new = before[name][~free[name]], after[name][~free[name]]
                    self.assertTrue(torch.equal(old, new), name)
                elif not name.startswith(("classifier.", "3.")):
                    self.assertTrue(torch.equal(before[name], after[name]), name)
        return plugin

    def test_the_surrogate_slope(self):
        x = torch.tensor([0, 0.1, -0.25, 0.4, -0.7, 1, -1.01])
        expected = torch.tensor([2, 1.6, 1, 0.4, 0.4, 0.4, 0])
        self.assertTrue(torch.allclose(surrogate_slope(x), expected))

    def test_every_domain_is_learned_in_its_share(self):
        for optimizer in sgd, adamw:
            with self.subTest(optimizer.__name__):
                strategy = make(normalised(nn.Linear(64, 2)), optimizer)
                plugin = self.learn(strategy, domains(3))
                for name, weight in plugin.weights.items():
                    free = float(weight.free.float().mean())
                    self.assertAlmostEqual(free, 2 / 5, delta=0.01)
                    values = strategy.model.get_parameter(name)[weight.free]
                    self.assertFalse(values.any())

    def test_a_higher_alpha_prunes_more(self):
        stream, free = domains(1), []
        for alpha in 0, 0.01, 0.1:
            strategy = make(mlp(), alpha=alpha)
            strategy.train(stream)
            weights = strategy.adaptcl.weights.values()
            free.append(sum(int(weight.free.sum()) for weight in weights))
        self.assertTrue(free[0] < free[1] < free[2], free)

    def test_dynamic_heads(self):
        self.learn(make(MTSimpleMLP(16, 64)), tasks())
        growing = normalised(IncrementalClassifier(64))
        self.learn(make(growing), tasks(task_labels=False))

    def test_a_multi_head_model_gets_the_papers_loss(self):
        stream = tasks()
        for optimizer, weight in (sgd, 10), (adamw, 60):
            found = []
            for alpha in None, weight / (80 * 6):
                torch.manual_seed(0)
                strategy = make(MTSimpleMLP(16, 64), optimizer, alpha=alpha)
                strategy.train(stream)
                found.append(answers(strategy.model, stream[0])[0])
            self.assertTrue(torch.equal(*found))

    def test_convolutional_models(self):
        images = {"shape": (3, 32, 32), "samples": 4}
        for network, stream in [
            (MTSimpleCNN(), tasks(**images)),
            (SlimResNet18(2, nf=2), domains(**images)),
        ]:
            with self.subTest(type(network).__name__):
                plugin = self.learn(make(network, train_epochs=1), stream, least=0)
                self.assertTrue(all(w.free.any() for w in plugin.weights.values()))

    def test_with_other_plugins_and_periodic_evaluation(self):
        for other in LwFPlugin(alpha=0.1), EWCPlugin(0.1), ReplayPlugin(20):
            with self.subTest(type(other).__name__):
                plugins = [other, AdaptCLPlugin()]
                strategy = make(mlp(), kind=Naive, plugins=plugins, eval_every=3)
                self.learn(strategy, domains())

    def test_a_domain_that_diverges_can_be_trained_again(self):
        stream, strategy = domains(), make(mlp())
        strategy.train(stream[0])
        before = answers(strategy.model, stream[0])[0]
        strategy.optimizer.param_groups[0]["lr"] = 1e20
        with self.assertRaisesRegex(ValueError, "train this domain again"):
            strategy.train(stream[1])
        self.assertTrue(torch.equal(answers(strategy.model, stream[0])[0], before))
        strategy.optimizer.param_groups[0]["lr"] = 0.05
        self.learn(strategy, stream[1:])

    def test_refusals(self):
        stream = domains()
        stopping = [EarlyStoppingPlugin(1, "valid")]
        spectral = nn.utils.spectral_norm(nn.Linear(16, 2))
        for message, network, options, experiences in [
            ("at least 0", mlp(), {"alpha": -1}, stream),
            ("EarlyStopping", mlp(), {"plugins": stopping}, stream),
            ("online", mlp(), {}, split_online_stream(stream, 16)),
            ("reparametrised", spectral, {}, stream),
            ("lazy", nn.LazyLinear(2), {}, stream),
            ("no weights to prune", IncrementalClassifier(16), {}, stream),
        ]:
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                make(network, **options).train(experiences)

    def test_a_full_or_changed_network_is_refused(self):
        stream = domains()
        full = make(mlp(), lambda p: torch.optim.SGD(p, 0), alpha=0, train_epochs=1)
        with self.assertRaisesRegex(ValueError, "No weights are free"):
            full.train(stream)
        changed = make(normalised(nn.Linear(64, 2)), train_epochs=1)
        changed.train(stream[0])
        changed.model.append(nn.Linear(2, 2))
        with self.assertRaisesRegex(ValueError, "has changed"):
            changed.train(stream[1])


if __name__ == "__main__":
    unittest.main()
