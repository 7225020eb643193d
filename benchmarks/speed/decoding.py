"""What ten times the images cost to decode, in time and in private memory.

Each measurement builds a benchmark from a folder of 96x96 JPEG files and reads one
epoch, in a new process with an empty cache. Decoding uses every core, so this is wall
time. Private memory is the peak of ``RssAnon``: mapped files do not count.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
from PIL import Image

from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.benchmarks.loading import batch_loader
from benchmarks.speed.memory import megabytes
from benchmarks.speed.timing import Ratios


def _write_images(root: Path, count: int) -> Path:
    random = np.random.RandomState(0)
    for index in range(count):
        path = root / str(index % 10) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = random.randint(256, size=(12, 12, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((96, 96)).save(path)
    return root


def _measure(images: Path) -> tuple[float, float]:
    def work() -> float:
        start = time.perf_counter()
        dataset = heterogeneous_benchmark([images]).train_stream[0].dataset
        for _ in batch_loader(dataset, batch_size=64, shuffle=True) or ():
            pass
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(1) as thread:
        os.environ["AVALANCHE_ISOLATION_CACHE"] = cache
        peak = megabytes("RssAnon")
        running = thread.submit(work)
        while wait([running], timeout=0.01).not_done:
            peak = max(peak, megabytes("RssAnon"))
        return running.result(), peak


def scaling(data_root: str, count: int = 2000, repeats: int = 3) -> Ratios:
    """Compare ``10 * count`` generated images with ``count``, in turns."""
    with (
        tempfile.TemporaryDirectory() as root,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        folders = [_write_images(Path(root, str(n)), n) for n in (count, 10 * count)]
        runs = [pool.map(_measure, folders, chunksize=1) for _ in range(repeats)]
    return {
        "decoding time": [large[0] / small[0] for small, large in runs],
        "decoding memory": [large[1] / small[1] for small, large in runs],
    }
