"""Small generated streams and networks, and the no-forgetting check."""

import warnings

import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    with_classes_timeline,
    with_task_labels,
)
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareSupervisedClassificationDataset,
)
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_isolation import GRAPA
from avalanche_isolation.allocation import FixedRate
from avalanche_isolation.reuse import ReuseAll

IMAGE = (3, 8, 8)


def dataset(x, y, label):
    return TaskAwareSupervisedClassificationDataset(
        [TensorDataset(x, y)],
        data_attributes=[
            DataAttribute(y.tolist(), "targets"),
            DataAttribute([label] * len(y), "targets_task_labels", True),
        ],
    )


def draw(index, classes, count, shape=IMAGE, noise=0.4, seed=0):
    """Noisy copies of a prototype for each class; `index` chooses the prototypes."""
    fixed = torch.Generator().manual_seed(1000 + index)
    generator = torch.Generator().manual_seed(seed)
    places = torch.arange(count) % len(classes)
    if shape == "tokens":
        words = torch.randperm(40, generator=fixed)[: 3 * len(classes)].view(-1, 3)
        x = words[places].gather(1, torch.randint(3, (count, 6), generator=generator))
    else:
        prototypes = torch.randn(len(classes), *shape, generator=fixed)
        prototypes += torch.randn(len(classes), shape[0], generator=fixed).view(
            len(classes), shape[0], *[1] * (len(shape) - 1)
        )
        x = prototypes[places] + noise * torch.randn(count, *shape, generator=generator)
    return x, torch.tensor(classes)[places]


def benchmark_of(train, test, labels):
    streams = {
        name: [dataset(*pair, t) for pair, t in zip(pairs, labels, strict=True)]
        for name, pairs in {"train": train, "test": test}.items()
    }
    return with_task_labels(with_classes_timeline(benchmark_from_datasets(**streams)))


def toy(classes=((0, 1, 2), (0, 1), (0, 1, 2, 3)), labels=None, count=96, **options):
    """A plain Avalanche benchmark whose experiences have nothing in common."""
    train = [draw(i, c, count, seed=i, **options) for i, c in enumerate(classes)]
    test = [draw(i, c, 24, seed=-1 - i, **options) for i, c in enumerate(classes)]
    return benchmark_of(train, test, labels or range(len(classes)))


def two_tasks(**options):
    return toy(((0, 1, 2), (0, 1)), **options)


def tensors(experience):
    rows = [experience.dataset[i] for i in range(len(experience.dataset))]
    return torch.stack([r[0] for r in rows]), torch.tensor([int(r[1]) for r in rows])


def mlp(inputs=192, width=32):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(inputs, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 5),
    )


def cnn(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 12, 3, stride=2, padding=1),
        norm(12),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(192, 32),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.Linear(32, 5),
    )


def adam(net, lr=1e-2):
    return torch.optim.Adam(net.parameters(), lr, weight_decay=1e-3)


def adamw(net, lr=1e-2):
    return torch.optim.AdamW(net.parameters(), lr, weight_decay=0.1)


def sgd(net, lr=3e-2):
    return torch.optim.SGD(net.parameters(), lr, momentum=0.9, weight_decay=5e-3)


def evaluator(*metrics):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of having no logger.
        return EvaluationPlugin(*metrics, loggers=[])


class Interrupt(SupervisedPlugin):
    def __init__(self, step=None):
        self.step = step

    def after_backward(self, strategy, **kwargs):
        if strategy.clock.train_exp_iterations == self.step:
            self.step = None
            raise KeyboardInterrupt


def make(method, net, optimizer=adam, **options):
    defaults = {"train_epochs": 3, "train_mb_size": 16, "evaluator": evaluator()}
    return method(model=net, optimizer=optimizer(net), **defaults | options)


def quick(**options):
    """GRAPA without its vote and search, for tests that are about something else."""
    return GRAPA(**{"reuse": ReuseAll(), "allocation": FixedRate(0.6)} | options)


def trained(benchmark, net=None, method=quick, **options):
    strategy = make(method, net or cnn(), **options)
    strategy.train(benchmark.train_stream)
    return strategy


@torch.no_grad()
def logits(model, benchmark, index):
    experience = benchmark.test_stream[index]
    return model(tensors(experience)[0], experience.task_label)


@torch.no_grad()
def own_logits(model, benchmark, index):
    """Like ``logits``, but of subnetwork ``index`` alone where it shares its label."""
    experience = benchmark.test_stream[index]
    labels = list(getattr(model, "subnetworks", {}).values())
    if labels.count(experience.task_label) > 1 and model.routes:
        return model.predictor.run(index, tensors(experience)[0])
    return logits(model, benchmark, index)


def accuracy(model, benchmark, index):
    y = tensors(benchmark.test_stream[index])[1]
    return float((logits(model, benchmark, index).argmax(1) == y).float().mean())


def same_logits(one, other, benchmark, indices=None):
    indices = range(len(benchmark.test_stream)) if indices is None else indices
    return all(
        torch.equal(logits(one, benchmark, i), logits(other, benchmark, i))
        for i in indices
    )


def check_no_forgetting(strategy, benchmark, least=0.9, **train_options):
    """Train the stream: each task is learned, and older logits keep every bit."""
    recorded = {}
    for index, experience in enumerate(benchmark.train_stream):
        strategy.train(experience, **train_options)
        assert accuracy(strategy.model, benchmark, index) >= least, f"task {index}"
        for old, expected in recorded.items():
            actual = own_logits(strategy.model, benchmark, old)
            assert torch.equal(actual, expected), f"task {index} changed task {old}"
        recorded[index] = own_logits(strategy.model, benchmark, index)
