"""Writes the sample of the present file format: `python -m tests.engine.samples.make`.

Samples of released versions are never written again.
"""

import json
from pathlib import Path

import torch
from torch import nn

from avalanche_isolation import GRAPA
from avalanche_isolation.subnets.io.files import VERSION
from avalanche_isolation.training.methods.growbrain import GeneratedGates
from tests import helpers as h


def benchmark():
    return h.toy([(0, 1), (1, 3), (0, 1, 2)], count=32, shape=(1, 8, 8))


def strategy():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    net = nn.Sequential(*layers, nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 2))
    return h.make(GRAPA, net, reuse=GeneratedGates())


def answers(model):
    x = torch.arange(128.0).view(2, 1, 8, 8).sin()
    found = {f"task {label}": model(x, label).tolist() for label in (1, 2)}
    return found | {"scores": model.route_scores(x)[:, 1:].tolist()}


if __name__ == "__main__":
    run, stem = strategy(), Path(__file__).with_name(f"run-v{VERSION}")
    run.train(benchmark().train_stream)
    run.model.forget(0)
    run.save(stem.with_suffix(".safetensors"))
    stem.with_suffix(".json").write_text(json.dumps(answers(run.model)) + "\n")
