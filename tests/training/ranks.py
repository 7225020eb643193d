"""What each of two ranks runs under torchrun, for test_distributed.py."""

import sys
from pathlib import Path

import torch
from avalanche.core import SupervisedPlugin
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from avalanche_isolation import GRAPA, AdaptCL, GRAPAPlus, IsolationError, RoutedAdaptCL
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.training import H2, WSN, GrowBrain
from tests import helpers as h

METHODS = GRAPA, GRAPAPlus, RoutedAdaptCL, H2, WSN, GrowBrain


class Seen(SupervisedPlugin):
    """Notes the inputs of the very first epoch."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def before_forward(self, strategy, **kwargs):
        if strategy.clock.train_exp_counter == strategy.clock.train_exp_epochs == 0:
            self.inputs += strategy.mb_x.flatten(1).sum(1).tolist()


def whole_batches(method, size, **options):
    """Every step sees all 96 samples, so their order plays no part."""
    benchmark = h.two_tasks()
    options |= {"optimizer": h.sgd, "train_epochs": 6, "train_mb_size": size}
    model = h.trained(benchmark, h.mlp(), method, **options).model
    return [h.logits(model, benchmark, index) for index in range(2)]


def differently_seeded(method, rank):
    net, seen = h.cnn(), Seen()
    torch.manual_seed(rank)
    net[0].reset_parameters()
    options = {"train_mb_size": 8, "train_epochs": 4, "plugins": [seen]}
    strategy = h.make(method, net, distributed=True, **options)
    h.check_no_forgetting(strategy, h.two_tasks(count=95))
    return {
        "state": strategy.model.state_dict(),
        "records": [record.to_dict() for record in strategy.records],
        "inputs": seen.inputs,
    }


def on_a_stream():
    benchmark = named_benchmark("digits-domains", image_size=8, train_limit=101)
    options = {"distributed": True, "accumulate": 2, "shared_head": False}
    strategy = h.trained(benchmark, h.cnn(), AdaptCL, **options)
    return strategy.model.state_dict(), strategy.clock.train_iterations


def refusal(action):
    try:
        action()
    except IsolationError as error:
        return str(error)


def main(folder):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    found = {m.__name__: differently_seeded(m, rank) for m in METHODS}
    found["halves"] = [whole_batches(m, 48, distributed=True) for m in METHODS[1:3]]
    found["stream"] = on_a_stream()
    uneven = h.two_tasks(count=32 + rank)
    found["uneven"] = refusal(lambda: h.trained(uneven, distributed=True))
    found["wrapped"] = refusal(lambda: h.make(GRAPA, DistributedDataParallel(h.mlp())))
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
