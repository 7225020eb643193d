import os
from pathlib import Path

import pytest

# Tiny networks run fastest on one thread, and test workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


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
