"""Train one model in several processes, with larger and cheaper steps.

torchrun --nproc-per-node 2 examples/distributed.py

- The ranks share out each epoch, and each takes ``train_mb_size`` samples a step under
  ``DistributedDataParallel``. Gates' gradients are averaged too.
- Votes, searches and router fits run in full on every rank, and the first rank's
  outcome holds, as do its norms. So they get no faster, and every rank ends with the
  same model.
- Evaluation is not shared out, nor is a loader that a plugin such as replay puts in
  place.
- Save from one rank.
"""

import os

import torch
from torch import distributed

from avalanche_isolation import GRAPAPlus
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import LightCNN

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
if on_gpus:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(0)
net = LightCNN(8, image_size=8)
strategy = GRAPAPlus(
    model=net,
    optimizer=torch.optim.Adam(net.parameters(), lr=5e-3),
    device=device,
    distributed=True,
    train_epochs=3,
    train_mb_size=32,  # For each rank, in each of two accumulated batches.
    accumulate=2,
    precision="bf16" if on_gpus else "fp32",
    channels_last=True,
    evaluator=None,
)
strategy.train(named_benchmark("digits", image_size=8).train_stream)

if distributed.get_rank() == 0:
    print(strategy.model.usage())
    strategy.model.save("model.safetensors")
distributed.destroy_process_group()
