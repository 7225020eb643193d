"""One model in two gloo processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from avalanche_isolation import GRAPA, IsolationError
from tests import helpers as h
from tests.training.ranks import METHODS, whole_batches


def same(one, other):
    return one.keys() == other.keys() and all(
        torch.equal(one[k], other[k]) for k in one
    )


def torchrun(folder, *program):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    launcher = [sys.executable, "-m", "torch.distributed.run", *where]
    subprocess.run(
        [*launcher, "--nproc-per-node", "2", *program],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        check=True,
        timeout=900,
    )


@pytest.mark.slow
def test_two_ranks_train_one_model(tmp_path):
    torchrun(Path(__file__).parents[2], "-m", "tests.training.ranks", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for name in (method.__name__ for method in METHODS):
        assert same(first[name]["state"], second[name]["state"]), name
        assert first[name]["records"] == second[name]["records"], name
        # Each has half of the 95 samples, and one of those serves both.
        inputs = first[name]["inputs"], second[name]["inputs"]
        assert len(inputs[0]) == len(inputs[1]) == (43 if name == "GRAPA" else 48)
        assert len(set(inputs[0]) & set(inputs[1])) == 1
    searched = first["GRAPA"]["records"][1]
    assert searched["votes"] and searched["probes"] and searched["rate"] > 0
    assert any("route" in key for key in first["GRAPA"]["state"])

    for method, halves in zip(METHODS[1:3], first["halves"], strict=True):
        torch.testing.assert_close(halves, whole_batches(method, 96), atol=1e-3, rtol=0)

    assert same(first["stream"][0], second["stream"][0])
    assert first["stream"][1] == 3 * 3 * 4  # Domains, epochs, and 51 samples by 16.
    for rank in first, second:
        assert "samples: the ranks have [32, 33]" in rank["uneven"]
        assert "distributed=True" in rank["wrapped"]


def test_distributed_needs_a_process_group():
    with pytest.raises(IsolationError, match="torchrun"):
        h.make(GRAPA, h.mlp(), distributed=True)
