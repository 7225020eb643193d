"""What ten times the images cost to decode, in time and in private memory.

Run ``python benchmarks/speed/cache_scaling.py`` on Linux. Each measurement builds a
benchmark from a folder of 96x96 JPEG files and reads one epoch, in a new process with
an empty cache. Private memory is the peak of ``RssAnon``: mapped files do not count.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
from PIL import Image


def _write_images(root: Path, count: int) -> Path:
    random = np.random.RandomState(0)
    for index in range(count):
        path = root / str(index % 10) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = random.randint(256, size=(12, 12, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((96, 96)).save(path)
    return root


def _private_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) / 1024


def _measure(images: Path) -> tuple[float, float, float]:
    from avalanche_isolation.benchmarks import heterogeneous_benchmark
    from avalanche_isolation.benchmarks.loading import batch_loader

    def work() -> float:
        start = time.perf_counter()
        dataset = heterogeneous_benchmark([images]).train_stream[0].dataset
        for _ in batch_loader(dataset, batch_size=64, shuffle=True) or ():
            pass
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(1) as thread:
        os.environ["AVALANCHE_ISOLATION_CACHE"] = cache
        before = peak = _private_megabytes()
        running = thread.submit(work)
        while wait([running], timeout=0.01).not_done:
            peak = max(peak, _private_megabytes())
        return running.result(), peak, peak - before


def cache_scaling(count: int = 2000, repeats: int = 3) -> dict[str, float]:
    """Compare ``10 * count`` images with ``count``: medians of interleaved runs."""
    with (
        tempfile.TemporaryDirectory() as root,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        folders = [_write_images(Path(root, str(n)), n) for n in (count, 10 * count)]
        runs = [pool.map(_measure, folders, chunksize=1) for _ in range(repeats)]
    median = statistics.median
    return {
        "time ratio": median(large[0] / small[0] for small, large in runs),
        "private memory ratio": median(large[1] / small[1] for small, large in runs),
        "MB above imports, few images": median(small[2] for small, _ in runs),
        "MB above imports, many images": median(large[2] for _, large in runs),
    }


if __name__ == "__main__":
    for name, value in cache_scaling().items():
        print(f"{name}: {value:.2f}")
