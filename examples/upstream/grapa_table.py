"""Reproduce GRAPA's ablation table on the stream MFKT, with a light CNN.

The tasks are MNIST, Fashion-MNIST, KMNIST and Tiny ImageNet, at 32 pixels. A cell is
the test accuracy after the last task, as a mean over the seeds.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.datasets import TinyImagenet
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import as_multitask
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.datasets import KMNIST, MNIST, FashionMNIST

from grapa import FREE, GRAPAModel, GRAPAPlugin

DATASETS = {
    "mnist": MNIST,
    "fashion_mnist": FashionMNIST,
    "kmnist": KMNIST,
    "tiny_imagenet": TinyImagenet,
}
SIZE = 32
FIXED_RATE = 0.75  # PackNet's.


class ReuseAll(GRAPAPlugin):
    def vote(self, strategy, older):
        return {layer.name: older for layer in strategy.model.layers}


class FixedRate(GRAPAPlugin):
    def search(self, strategy):
        return FIXED_RATE


def load(name: str, split: str, args) -> TensorDataset:
    """The same random ``args.samples`` of a split in every run."""
    if args.npz:
        arrays = np.load(args.root / f"{name}.npz")
        pairs = list(zip(arrays[f"x_{split}"], arrays[f"y_{split}"]))
    else:
        pairs = DATASETS[name](args.root, train=split == "train", download=True)
    rows = np.random.default_rng(0).permutation(len(pairs))[: args.samples]
    images, y = zip(*(pairs[row] for row in rows))
    images = (Image.fromarray(np.asarray(image)).convert("RGB") for image in images)
    x = torch.as_tensor(np.stack([image.resize((SIZE, SIZE)) for image in images]))
    dataset = TensorDataset(x.permute(0, 3, 1, 2) / 127.5 - 1, torch.tensor(y))
    dataset.targets = [int(label) for label in y]
    return dataset


def light_cnn(width: int) -> nn.Module:
    """Three blocks that double the channels and halve the image, and a hidden layer."""
    net, channels = nn.Sequential(), [3, width, 2 * width, 4 * width]
    for inputs, outputs in zip(channels, channels[1:]):
        net.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        net.extend([nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU()])
    hidden = nn.Linear(channels[-1] * (SIZE // 8) ** 2, 8 * width)
    net.extend([nn.Flatten(), hidden, nn.ReLU()])
    net.add_module("classifier", nn.Linear(8 * width, 2))
    return as_multitask(net.to(memory_format=torch.channels_last), "classifier")


def run(benchmark, tasks, model, plugins, args):
    """Train on ``tasks`` in turn, and return their accuracies at the end."""
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), args.lr),
        train_epochs=args.epochs,
        train_mb_size=64,
        eval_mb_size=256,
        device=args.device,
        plugins=plugins,
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
    )
    strategy.train([benchmark.train_stream[task] for task in tasks])
    results = strategy.eval([benchmark.test_stream[task] for task in tasks])
    key = "Top1_Acc_Exp/eval_phase/test_stream/Task{0:03}/Exp{0:03}"
    return [results[key.format(task)] for task in tasks]


def isolated(plugin, benchmark, args):
    """Give each task's accuracy, and the share of one network's weights in use."""
    model = GRAPAModel(light_cnn(args.width))
    accuracies = run(benchmark, range(len(DATASETS)), model, [plugin()], args)
    owners = torch.cat([layer.owner.flatten() for layer in model.layers])
    tiny = sum(model.tiny.values())
    used = int((owners != FREE).sum()) + len(DATASETS) * tiny
    return accuracies, used / (len(owners) + tiny)


def separate(benchmark, args):
    tasks = range(len(DATASETS))
    runs = [run(benchmark, [task], light_cnn(args.width), [], args) for task in tasks]
    return [accuracy for (accuracy,) in runs], len(tasks)


ROWS = {
    "GRAPA": partial(isolated, GRAPAPlugin),
    "without the vote": partial(isolated, ReuseAll),
    "without the search": partial(isolated, FixedRate),
    "separate networks": separate,
}


def main():
    warnings.filterwarnings("ignore", "No loggers")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--root", type=Path, default="data", help="the datasets are downloaded here")
    add("--npz", action="store_true", help="read NAME.npz there: x_train, y_test, ...")
    add("--samples", type=int, help="at most so many of each split; by default all")
    add("--width", type=int, default=8, help="the channels of the first block")
    add("--epochs", type=int, default=9)
    add("--lr", type=float, default=2e-3)
    add("--seeds", type=int, default=3)
    add("--device", default="cpu")
    args = parser.parse_args()
    benchmark = nc_benchmark(
        *(
            [load(name, split, args) for name in DATASETS]
            for split in ("train", "test")
        ),
        n_experiences=len(DATASETS),
        task_labels=True,
        shuffle=False,
        one_dataset_per_exp=True,
        class_ids_from_zero_in_each_exp=True,
    )
    print("| method |", " | ".join(DATASETS), "| mean | shared weights used |")
    print("| --- " * (len(DATASETS) + 3) + "|")
    for name, method in ROWS.items():
        runs = []
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            runs.append(method(benchmark, args))
        accuracies, used = (100 * np.array(column) for column in zip(*runs))
        cells = [f"{accuracy:.1f}" for accuracy in accuracies.mean(0)]
        cells.append(f"{accuracies.mean():.1f} ± {accuracies.mean(1).std():.1f}")
        print(f"| {name} |", " | ".join(cells), f"| {used.mean():.0f}% |", flush=True)


if __name__ == "__main__":
    main()
