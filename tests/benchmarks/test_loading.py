"""Every way of loading gives the same inputs."""

import copy
import multiprocessing

import numpy as np
import pytest
import torch
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader
from torch.nn.functional import pad
from torch.utils.data import DataLoader

from avalanche_isolation.benchmarks import heterogeneous_benchmark, named_benchmark
from avalanche_isolation.benchmarks.loading import batch_loader
from avalanche_isolation.benchmarks.rendering import Renderer
from tests.benchmarks.helpers import npz, tensors


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return npz(tmp_path_factory.mktemp("root") / "mnist.npz").parent


def build(root, **options):
    return heterogeneous_benchmark(
        ["mnist"] * 2, data_root=root, image_size=8, **options
    )


def joined(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def assert_equal(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == other.dtype and torch.equal(one, other)


LOADERS = {
    "plain": lambda d: DataLoader(d, 10),
    "collated": lambda d: DataLoader(d, 10, collate_fn=d.collate_fn),
    "avalanche": lambda d: TaskBalancedDataLoader(d, 10, shuffle=False),
    "general": lambda d: DataLoader(d.subset(range(9)) + d.subset(range(9, 36)), 10),
    "copied": lambda d: batch_loader(copy.deepcopy(d), batch_size=10, shuffle=False),
    "sampled": lambda d: batch_loader(
        d, batch_size=7, shuffle=False, sampler=range(36)
    ),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_every_loader_sees_the_same_batches(root, loader):
    benchmark = named_benchmark("permuted-mnist", data_root=root, augment=True)
    dataset = benchmark.train_stream[1].dataset.eval()
    assert_equal(joined(LOADERS[loader](dataset)), tensors(dataset))


def test_avalanches_loader_renders_whole_batches(root, monkeypatch):
    sizes, original = [], Renderer.render

    def counted(self, rows):
        sizes.append(len(rows))
        return original(self, rows)

    monkeypatch.setattr(Renderer, "render", counted)
    list(TaskBalancedDataLoader(build(root).train_stream[0].dataset.train(), 16))
    assert sizes == [16, 16, 4]


def test_a_sample_is_an_image_a_label_and_a_task(root):
    dataset = build(root).train_stream[1].dataset
    xs, ys, _ = tensors(dataset)
    for at in (5, -1):
        x, y, t = dataset[at]
        assert torch.equal(x, xs[at]) and (y, t) == (ys[at], 1) and type(y) is int
    assert list(dataset.targets) == ys.tolist() == [sample[1] for sample in dataset]


def test_subsets_and_views_stay_fast_and_all_else_is_left_to_avalanche(root):
    first, second = (experience.dataset for experience in build(root).train_stream)
    view = first.subset(torch.tensor([9, 3, 20, 3])).eval().subset([2, 1]).train()
    assert_equal(tensors(view), [part[[20, 3]] for part in tensors(first)])
    negated = first.replace_current_transform_group(torch.Tensor.neg).subset([4])
    assert torch.equal(negated[0][0], -first[4][0])
    relabelled = first.update_data_attribute("targets_task_labels", [7] * 36)
    assert relabelled[0][2] == 7
    for dataset in (first + second, negated, relabelled):
        assert type(batch_loader(dataset, batch_size=4)) is DataLoader


def test_concatenation_with_a_foreign_dataset_either_way_round(root):
    ours = build(root).train_stream[1].dataset
    labels = [
        DataAttribute([5, 6], "targets"),
        DataAttribute([9, 9], "targets_task_labels", use_in_getitem=True),
    ]
    samples = [(torch.ones(3, 8, 8), 5), (torch.ones(3, 8, 8), 6)]
    foreign = AvalancheDataset([samples], data_attributes=labels)
    for both, at in ((ours.concat(foreign), 0), (foreign.concat(ours), 2)):
        x, y, t = next(iter(DataLoader(both, 38, collate_fn=both.collate_fn)))
        assert_equal([part[at : at + 36] for part in (x, y, t)], tensors(ours))
        assert sorted(t.tolist()) == [1] * 36 + [9] * 2


def test_the_loader_shuffles_each_epoch_from_torchs_seed(root):
    dataset = build(root, augment=True).train_stream[0].dataset

    def loader(**options):
        torch.manual_seed(3)
        return batch_loader(dataset, batch_size=10, shuffle=True, **options)

    epochs = loader(num_workers=0, pin_memory=False, persistent_workers=True)
    first, second = joined(epochs), joined(epochs)
    assert_equal(first, joined(loader()))
    assert first[1].bincount().tolist() == [12] * 3 and not torch.equal(
        first[1], second[1]
    )
    assert [len(y) for _, y, _ in loader(drop_last=True)] == [10] * 3
    assert (len(epochs), len(loader(drop_last=True))) == (4, 3)


def test_a_users_sampler_and_collate_function_are_used(root):
    dataset = build(root).train_stream[0].dataset
    x, y, _ = tensors(dataset)

    def batches(**options):
        return list(batch_loader(dataset, batch_size=2, shuffle=True, **options))

    assert torch.equal(joined(batches(sampler=np.array([7, 0, 7])))[0], x[[7, 0, 7]])
    assert batches(sampler=[]) == []
    chosen = batches(batch_sampler=[[1, 2, 3], [4]], drop_last=True)
    assert [batch[1].tolist() for batch in chosen] == [y[1:4].tolist(), [y[4]]]
    labels = batches(sampler=range(2), collate_fn=lambda rows: [r[1] for r in rows])
    assert labels == [y[:2].tolist()]


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="needs PyTorch 2.6")
@pytest.mark.parametrize("present", [True, False])
def test_memory_is_pinned_for_any_accelerator_that_can_use_it(
    root, monkeypatch, present
):
    dataset, pinned = build(root).train_stream[0].dataset, []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: present)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x) or x)
    list(batch_loader(dataset, batch_size=36, shuffle=False, pin_memory=True))
    assert len(pinned) == 3 * present


@pytest.mark.parametrize(("augment", "count"), [(True, 9), ("flip", 18)])
def test_augmentation_shifts_training_images_only(root, augment, count):
    torch.manual_seed(0)
    benchmark, plain = build(root, augment=augment), build(root)
    dataset = benchmark.train_stream[0].dataset
    image = plain.train_stream[0].dataset[0][0]
    expected = {
        pad(side, [1] * 4, value=-1)[:, i : i + 8, j : j + 8].numpy().tobytes()
        for side in (image, image.flip(2))[: count // 9]
        for i in range(3)
        for j in range(3)
    }
    repeated = dataset.eval().subset([0] * 150).train()
    for images in (tensors(repeated)[0], [x for x, _, _ in repeated + repeated]):
        assert {x.numpy().tobytes() for x in images} == expected
    assert torch.equal(dataset.eval()[0][0], image)
    tests = (b.test_stream[0].dataset.train() for b in (benchmark, plain))
    assert_equal(*map(tensors, tests))


@pytest.fixture
def spawn():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.slow
def test_spawned_workers_see_the_same_batches(root, spawn):
    first, second = (e.dataset.eval() for e in build(root, augment=True).train_stream)
    options = {"batch_size": 10, "num_workers": 1, "shuffle": False}
    assert_equal(joined(batch_loader(first, **options)), tensors(first))
    x, _, t = joined(TaskBalancedDataLoader(first + second, **options))
    assert torch.equal(x[t == 1], tensors(second)[0])
