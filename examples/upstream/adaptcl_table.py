"""Reproduce the LeNet-5 half of AdaptCL's Table III, on strong shifts of MNIST.

The domains are MNIST, the same with its pixels permuted, and the same inverted. Cells
are test accuracies, as means over the seeds. The defaults are the paper's settings.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import ni_benchmark
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.datasets import MNIST

from adaptcl import AdaptCL

SIZE = 32
DOMAINS = 3
PAPER_ALPHA = 1e-5


def load(split: str, args):
    """Each domain's images, and their common labels."""
    if args.npz:
        arrays = np.load(args.root / "mnist.npz")
        x, y = (torch.as_tensor(arrays[f"{part}_{split}"]) for part in "xy")
    else:
        data = MNIST(args.root, train=split == "train", download=True)
        x, y = data.data, data.targets
    x = x[: args.samples, None] / 127.5 - 1
    x = nn.functional.interpolate(x, SIZE, mode="bilinear")
    order = torch.randperm(SIZE**2, generator=torch.Generator().manual_seed(0))
    return [x, x.flatten(1)[:, order].view_as(x), -x], y[: args.samples].long()


def joined(images, y) -> TensorDataset:
    dataset = TensorDataset(torch.cat(images), y.repeat(DOMAINS))
    dataset.targets = y.tolist() * DOMAINS
    return dataset


def lenet5() -> nn.Module:
    net = nn.Sequential()
    for inputs, outputs in (1, 6), (6, 16):
        net.extend([nn.Conv2d(inputs, outputs, 5), nn.ReLU(), nn.AvgPool2d(2)])
    net.extend([nn.Flatten(), nn.Linear(400, 120), nn.ReLU()])
    return net.extend([nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)])


def run(method, separate: bool, stream, test, args):
    """Give each domain's accuracy when it is learned, and at the end."""

    @torch.no_grad()
    def accuracy(model, domain):
        guesses = model.eval()(test[0][domain].to(args.device)).argmax(1).cpu()
        return 100 * float((guesses == test[1]).float().mean())

    learned = []
    for domain, experience in enumerate(stream):
        if separate or not domain:
            model = lenet5()
            strategy = method(
                model=model,
                optimizer=torch.optim.SGD(
                    model.parameters(), args.lr, momentum=0.9, nesterov=True
                ),
                train_epochs=args.epochs,
                train_mb_size=64,
                device=args.device,
                evaluator=EvaluationPlugin(loggers=[]),
            )
        strategy.train(experience)
        learned.append(accuracy(model, domain))
    final = [accuracy(model, domain) for domain in range(DOMAINS)]
    return learned, learned if separate else final


ROWS = {
    "separate networks": partial(run, Naive, True),
    "fine-tuning": partial(run, Naive, False),
    "AdaptCL": partial(run, AdaptCL, False),
    "with the paper's loss": partial(run, partial(AdaptCL, alpha=PAPER_ALPHA), False),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--root", type=Path, default="data", help="MNIST is downloaded here")
    add("--npz", action="store_true", help="read mnist.npz there: x_train, y_test, ...")
    add("--samples", type=int, help="at most so many of each split; by default all")
    add("--epochs", type=int, default=20)
    add("--lr", type=float, default=1e-3)
    add("--seeds", type=int, default=3)
    add("--device", default="cpu")
    args = parser.parse_args()
    train, test = joined(*load("train", args)), load("test", args)
    parts = torch.arange(len(train)).view(DOMAINS, -1).tolist()
    benchmark = ni_benchmark(train, joined(*test), DOMAINS, fixed_exp_assignment=parts)
    print("| method | each domain, when learned | ACC | BWT |")
    print("| --- | --- | --- | --- |")
    for name, method in ROWS.items():
        runs = []
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            runs.append(method(benchmark.train_stream, test, args))
        learned, final = (np.array(column) for column in zip(*runs))
        each = ", ".join(f"{accuracy:.1f}" for accuracy in learned.mean(0))
        acc = f"{final.mean():.1f} ± {final.mean(1).std():.1f}"
        bwt = (final - learned)[:, :-1].mean()
        print(f"| {name} | {each} | {acc} | {bwt:.1f} |", flush=True)


if __name__ == "__main__":
    main()
