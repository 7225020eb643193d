"""What MPS, CUDA and Windows need and the fake device cannot show, under mocks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from avalanche.training import Naive
from torch import nn

from avalanche_isolation import GRAPAPlus, IsolatedModel
from avalanche_isolation.benchmarks import named_benchmark
from avalanche_isolation.engine.ranks import GroupRanks
from avalanche_isolation.routing import base as routing
from avalanche_isolation.subnets import batches, randomness
from avalanche_isolation.subnets.active import pruning
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.precision import full_precision
from avalanche_isolation.training import H2, GRAPAPlusPlugin, loop
from avalanche_isolation.training.baselines import FineTuning
from tests import helpers as h
from tests.zoo import Recurrent

pytestmark = pytest.mark.filterwarnings("ignore:Subnetwork . is no better than chance")
MPS, CUDA = torch.device("mps"), torch.device("cuda", 1)


def stream(shape=(6,)):
    return h.two_tasks(count=32, shape=shape)


def in_naive(*, model, **options):
    return Naive(model=IsolatedModel(model), plugins=[GRAPAPlusPlugin()], **options)


@pytest.mark.parametrize("method", [GRAPAPlus, in_naive, FineTuning])
@pytest.mark.parametrize(("device", "blocks"), [(MPS, True), (CUDA, False)])
def test_a_copy_to_mps_blocks_and_one_to_cuda_does_not(method, device, blocks):
    strategy = h.make(method, h.mlp(6), train_epochs=1)
    strategy.train(stream().train_stream[0])
    strategy.device, strategy.mbatch = device, [torch.zeros(2, 6), torch.arange(2)]
    strategy.is_training = False
    with mock.patch.object(torch.Tensor, "to") as to:
        strategy._unpack_minibatch()
    assert to.call_args_list == [mock.call(device, non_blocking=not blocks)] * 2


def test_the_router_of_a_model_on_mps_runs_on_the_cpu():
    x = torch.randn(4, *h.IMAGE)
    on_mps = SimpleNamespace(device=MPS)
    features = mock.Mock(return_value=[torch.zeros(4, 2)], is_network=False)
    with (
        mock.patch.object(batches, "main_input", return_value=on_mps),
        mock.patch.object(batches, "count", return_value=4),
        mock.patch.object(torch.Tensor, "to", return_value=x) as to,
    ):
        routing.features_of(features, x)
    to.assert_called_once_with(torch.device("cpu"))
    assert routing.working_device(CUDA) == CUDA


def test_autocast_is_left_alone_where_it_is_off():
    """Even `autocast("mps", enabled=False)` raises on PyTorch 2.4."""
    refusing = mock.patch.object(torch, "autocast", side_effect=RuntimeError)
    with refusing as autocast, full_precision(MPS):
        autocast.assert_not_called()


def test_pruning_off_the_cpu_needs_no_kthvalue_and_reads_no_values():
    scores = torch.empty(4, 5, device="meta")  # Reading a meta tensor raises.
    with (
        mock.patch.object(torch, "kthvalue", side_effect=NotImplementedError),
        mock.patch.object(torch.Tensor, "kthvalue", side_effect=NotImplementedError),
    ):
        assert pruning.largest(scores, 3, scores > 0).shape == (4, 5)
        assert pruning.kth_largest(scores, 3, scores > 0).shape == ()


@pytest.mark.parametrize(("device", "pins"), [(CUDA, True), (MPS, False)])
def test_batches_for_cuda_are_pinned(device, pins):
    strategy = h.make(GRAPAPlus, h.mlp(6))
    experience = named_benchmark("digits", train_limit=16).train_stream[0]
    strategy.device, strategy.experience = device, experience
    strategy.adapted_dataset = experience.dataset
    with mock.patch.object(loop, "batch_loader") as loader:
        strategy.make_train_dataloader()
    assert loader.call_args.kwargs["pin_memory"] is pins


def test_a_rank_makes_its_gpu_the_current_one_for_nccl():
    with mock.patch.object(torch.cuda, "set_device") as set_device:
        GroupRanks(torch.device("cpu"))
        GroupRanks(CUDA)
    set_device.assert_called_once_with(CUDA)


def test_rnns_meet_cudnns_rules(monkeypatch):
    """No backward pass in eval mode, and a finished task's weights in one block."""
    cudnn, passes = torch.backends.cudnn, set()
    monkeypatch.setattr(cudnn, "deterministic", True)

    def note(rnn, inputs, output):
        state = rnn.training, cudnn.enabled, cudnn.deterministic
        if output[0].requires_grad:
            output[0].register_hook(lambda gradient: passes.add(state))

    net, data = Recurrent(nn.GRU), stream((2, 6))
    net.rnn.register_forward_hook(note)
    model = h.trained(data, net, H2, train_epochs=2).model
    assert passes == {(True, True, True), (False, False, True)}
    assert cudnn.enabled
    with mock.patch.object(nn.RNNBase, "flatten_parameters", autospec=True) as flatten:
        h.logits(model, data, 0)
    assert flatten.call_args.args[0] is not net.rnn


class LateDevice:
    """Like `torch.cuda`: until it starts it queues calls, and then runs seeds last."""

    def __init__(self):
        self.started, self.state, self._queued = False, None, []

    def is_available(self):
        return True

    def is_initialized(self):
        return self.started

    def device_count(self):
        return 1

    def manual_seed_all(self, seed):
        self._queued.append(torch.tensor([seed]))
        if self.started:
            self.get_rng_state()

    def set_rng_state(self, state, index=0):
        self._queued.insert(0, state)
        if self.started:
            self.get_rng_state()

    def get_rng_state(self, index=0):
        self.started, self.state = True, [self.state, *self._queued][-1]
        self._queued.clear()
        return self.state


@pytest.fixture(params=["cuda", "mps", "xpu"])
def late_device(request, monkeypatch):
    device = LateDevice()
    device.name = request.param
    device.manual_seed_all(1)
    # Only this module sees it, so that PyTorch itself is not misled.
    ours = {"cuda": None, "mps": None, "xpu": None, device.name: device}
    monkeypatch.setattr(randomness, "torch", SimpleNamespace(**vars(torch) | ours))
    return device


def test_a_state_restored_before_the_device_has_started_is_kept(late_device):
    state = randomness.random_state()
    assert not late_device.started
    randomness.set_random_state(state | {late_device.name: [torch.tensor([7])]})
    assert late_device.get_rng_state() == 7


def test_a_trial_seeds_the_device_and_gives_back_its_state(late_device):
    late_device.get_rng_state()
    with randomness.seeded("trial"):
        assert late_device.get_rng_state() == randomness.derive("trial")
    assert late_device.get_rng_state() == 1


def test_what_is_read_from_a_file_does_not_keep_it_mapped(tmp_path):
    """Windows cannot delete or replace a mapped file."""
    path = tmp_path / "file"
    files.write(path, {"values": torch.ones(4096)})
    values = files.read(path)["values"]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert values.sum() == 4096
    path.unlink()
