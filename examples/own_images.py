"""From your own image folders to the accuracy on each task.

    python examples/own_images.py photos/parts photos/defects

Each folder holds a folder for each class, directly or inside train/ and test/. With no
arguments, the script writes two such folders from scikit-learn's digits.
"""

import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits

from avalanche_isolation import GRAPA
from avalanche_isolation.benchmarks import describe, heterogeneous_benchmark
from avalanche_isolation.models import LightCNN


def sample_folders(root: Path) -> list[Path]:
    """Write one folder of digits by value and one, on white, by parity."""
    digits = load_digits()
    for index, value in enumerate(digits.target[:600]):
        ink = (digits.images[index] * 15).astype("uint8")
        parity = "odd" if value % 2 else "even"
        for folder, pixels in ((f"value/{value}", ink), (f"parity/{parity}", ~ink)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / folder / f"{index}.png")
    return [root / "value", root / "parity"]


def main(folders: list[Path]) -> None:
    """Learn the folders one after another, then test on each."""
    benchmark = heterogeneous_benchmark(folders)
    print(describe(benchmark))

    torch.manual_seed(0)
    net = LightCNN(8)
    optimizer = torch.optim.Adam(net.parameters(), lr=2e-3)
    strategy = GRAPA(model=net, optimizer=optimizer, train_epochs=9, train_mb_size=32)
    for experience in benchmark.train_stream:
        strategy.train(experience)

    results = strategy.eval(benchmark.test_stream)
    for task, name in enumerate(benchmark.info.names):
        key = f"Top1_Acc_Exp/eval_phase/test_stream/Task{task:03}/Exp{task:03}"
        print(f"{name}: {results[key]:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main([Path(name) for name in sys.argv[1:]] or sample_folders(Path(scratch)))
