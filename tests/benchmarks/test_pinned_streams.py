"""Published results rest on these pixels, subsets, labels and orders."""

import pytest

from avalanche_isolation.benchmarks import named_benchmark
from tests.benchmarks.helpers import fingerprint

OPTIONS = {"train_limit": 400, "test_limit": 120, "seed": 1, "validation": 0.1}
BUNDLED = {
    "digits": "6960fcaa78b40790",
    "digits-domains": "42f9e8c3fa813e10",
}
REAL = {
    "mfkt": "becd8f02e06f2003",
    "mfkt-r1": "0e25ba2dbcfbbce0",
    "mfkt-r2": "e18dfc1e5dee32d2",
    "mucf": "9c91c8725d6cfb40",
    "mucf-r1": "f1dcb81417626fa3",
    "mucf-r2": "b9db8be083d43c0d",
    "mnist-strong": "2b6f3dcdaf4d84ba",
    "mnist-mild": "f418df0fb866dac5",
    "pacs": "6e718ce970612902",
    "permuted-mnist": "7f19414dbcee03b7",
    "split-mnist": "967e1c7a055ba206",
}


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_stream_is_unchanged(name):
    assert fingerprint(named_benchmark(name, **OPTIONS)) == BUNDLED[name]


def test_the_hash_of_a_bundled_source_is_unchanged():
    source = named_benchmark("digits-domains", image_size=8).info.sources[0]
    assert source.sha256.startswith("e97f22011fe6d07d")


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_real_stream_is_unchanged(name, data_root):
    benchmark = named_benchmark(name, data_root=data_root, **OPTIONS)
    assert fingerprint(benchmark) == REAL[name]
