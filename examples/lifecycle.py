"""Resume a run, load its model, export one task and forget another.

    python examples/lifecycle.py

Stop it at any time and start it again: it goes on from run.safetensors.
"""

from pathlib import Path

import torch

from avalanche_isolation import GRAPAPlus, IsolatedModel
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import MLP

checkpoint = Path("run.safetensors")
stream = named_benchmark("digits", image_size=8).train_stream

torch.manual_seed(0)
net = MLP(image_size=8)
optimizer = torch.optim.Adam(net.parameters(), lr=2e-3)
strategy = GRAPAPlus(model=net, optimizer=optimizer, train_epochs=4, evaluator=None)
if checkpoint.exists():
    strategy.restore(checkpoint)
for experience in stream[strategy.clock.train_exp_counter :]:
    strategy.train(experience)
    strategy.save(checkpoint)

model = IsolatedModel.load(checkpoint, MLP(image_size=8))
x = stream[2].dataset[0][0][None]
torch.export.save(torch.export.export(model.export(2), (x,)), "parity.pt2")

print(model.forget(0))
shipped = torch.export.load("parity.pt2").module()
print("task 2 is unchanged:", torch.equal(shipped(x), model(x, 2)))
