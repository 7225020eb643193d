"""A small stored run of every method, and what it answers.

`python -m tests.formats.samples FOLDER` writes them with the installed release. The
folder of a released format version is never written again.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from avalanche_isolation import training
from avalanche_isolation.training import baselines
from tests import helpers as h

ISOLATING = {
    "GRAPA": {"min_retention": 0.9},
    "GRAPAPlus": {},
    "AdaptCL": {"alpha": 0.05},
    "RoutedAdaptCL": {},
    "IsolatedPackNet": {"rate": 0.6},
    "PackNetStar": {"expected_tasks": 3, "shared_head": False},
    "H2": {"rate": 0.6},
    "GrowBrain": {"rate": 0.6},
    "WSN": {},
}
BASELINES = {
    "FineTuning": {},
    "FairLwF": {},
    "FairEWC": {},
    "FairPackNet": {"expected_tasks": 3},
    "Independent": {},
}
# These came after format version 1.
LATER = {"SupSup": {}, "Piggyback": {}, "LoRA": {"rank": 2}, "Graft": {"budget": 0.2}}


def benchmark():
    return h.toy([(0, 1), (1, 3), (0, 1, 2)], count=64, shape=(6,), noise=0.1)


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 12)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(12, 4))


def strategy(name):
    method = getattr(baselines if name in BASELINES else training, name)
    options = (ISOLATING | BASELINES | LATER)[name]
    return h.make(
        method,
        network(),
        lambda net: torch.optim.Adam(net.parameters(), 2e-2),
        train_epochs=9,
        **options,
    )


@torch.no_grad()
def answers(model):
    x = torch.arange(18.0).view(3, 6).sin()
    found = {f"task {label}": model.eval()(x, label).tolist() for label in (0, 1)}
    if getattr(model, "routes", False):
        found["route scores"] = model.route_scores(x)[:, :2].tolist()
    return found


def write(folder):
    expected = {}
    for name in ISOLATING | BASELINES | LATER:
        if hasattr(training, name) or name in BASELINES:
            run = strategy(name)
            run.train(benchmark().train_stream[:2])
            run.save(folder / f"{name}.safetensors")
            expected[name] = answers(run.model)
            if name == "GrowBrain":
                run.model.save(folder / "model.safetensors")
                state = {k: v.clone() for k, v in run.model.state_dict().items()}
                save_file(state, folder / "state_dict.safetensors")
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
