"""Fixtures for all tests, their seeds, and their order."""

import os
import random
import zlib
from pathlib import Path

import pytest
from hypothesis import settings

# Tiny networks run fastest on one thread, and test workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("repeatable", derandomize=True, database=None)
settings.load_profile("repeatable")


def seed_all(seed=0):
    import numpy as np  # Only after the number of threads is set.
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def pytest_collectstart():
    seed_all()  # For what a test module draws as it is imported.


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """Give each fixture its own seed, whichever test is the first to ask for it."""
    seed_all(zlib.crc32(fixturedef.argname.encode()))
    try:
        return (yield)
    finally:
        seed_all()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed_all()


def pytest_addoption(parser):
    parser.addoption(
        "--shuffle", type=int, metavar="SEED", help="run the tests in a random order"
    )


def pytest_collection_modifyitems(config, items):
    """Shuffle the files, and the tests in each, so its fixtures are made once."""
    if (seed := config.getoption("shuffle")) is not None:
        random.Random(seed).shuffle(items)
        files = list(dict.fromkeys(item.path for item in items))
        items.sort(key=lambda item: files.index(item.path))


@pytest.fixture(scope="session")
def data_root():
    """The folder of real images: ``$ISOLATION_TEST_DATA`` or ``../shared/data``."""
    beside = Path(__file__).parents[2] / "shared" / "data"
    root = Path(os.environ.get("ISOLATION_TEST_DATA", beside))
    if not (root / "mnist.npz").exists():
        pytest.skip("needs the real images; set ISOLATION_TEST_DATA to their folder")
    return root


@pytest.fixture(scope="session", autouse=True)
def image_cache(tmp_path_factory):
    """Keep decoded images out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AVALANCHE_ISOLATION_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
