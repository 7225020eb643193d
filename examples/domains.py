"""Learn domains without task labels, with AdaptCL and with RoutedAdaptCL.

python examples/domains.py
"""

import torch

from avalanche_isolation import AdaptCL, RoutedAdaptCL
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.models import MLP

benchmark = named_benchmark("digits-domains", image_size=8)
samples = [sample for domain in benchmark.test_stream for sample in domain.dataset]
x = torch.stack([sample[0] for sample in samples])
y = torch.tensor([sample[1] for sample in samples])

for method in AdaptCL, RoutedAdaptCL:
    torch.manual_seed(0)
    net = MLP(image_size=8)
    optimizer = torch.optim.Adam(net.parameters(), lr=2e-3)
    strategy = method(model=net, optimizer=optimizer, train_epochs=6, evaluator=None)
    strategy.train(benchmark.train_stream)
    right = strategy.model(x).argmax(1) == y  # All domains in one batch.
    print(f"{method.__name__}: {right.float().mean():.1%}")

print("samples for each subnetwork:", strategy.model.route(x).bincount().tolist())
