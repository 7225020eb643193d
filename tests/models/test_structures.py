"""Inputs and outputs that are not one tensor, and networks that are mostly frozen."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from avalanche_isolation import (
    GRAPA,
    AdaptCL,
    GRAPAPlus,
    GRAPAPlusPlugin,
    IsolatedModel,
    RoutedAdaptCL,
)
from avalanche_isolation.training import H2, WSN, GrowBrain, LoRA, check_strategy
from tests import helpers as h


def padded(rows, as_tuple=False):
    texts, *labels = zip(*rows, strict=True)
    ids = pad_sequence(list(texts), batch_first=True)
    x = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return [tuple(x.values()) if as_tuple else x, *map(torch.tensor, labels)]


def sentences(as_tuple=False, classes=((0, 1, 2), (0, 2))):
    """Each class has three words of its own, and each text a length of its own."""

    def dataset(task, count, seed):
        generator = torch.Generator().manual_seed(seed)
        rows = []
        for row in range(count):
            y = classes[task][row % len(classes[task])]
            length = int(torch.randint(2, 12, (), generator=generator))
            words = torch.randint(3, (length,), generator=generator)
            rows.append((1 + 9 * task + 3 * y + words, y))
        return AvalancheDataset(
            [rows],
            data_attributes=[
                DataAttribute([task] * count, "targets_task_labels", True)
            ],
            collate_fn=partial(padded, as_tuple=as_tuple),
        )

    return benchmark_from_datasets(
        train=[dataset(task, 64, task) for task in range(2)],
        test=[dataset(task, 16, 9) for task in range(2)],
    )


def batch(*experiences):
    rows = [e.dataset[i] for e in experiences for i in range(len(e.dataset))]
    return experiences[0].dataset.collate_fn(rows)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(20, 16), nn.Linear(16, 16)
        self.out = nn.Linear(16, 4)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        mean = (self.embedding(input_ids) * mask).sum(1) / mask.sum(1)
        return self.out(self.hidden(mean).relu())


class WholeBatch(Words):
    def forward(self, batch):
        return {"hidden": torch.zeros(()), "logits": super().forward(**batch)}


def bert():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=12,
        initializer_range=0.2,
    )
    return transformers.AutoModelForSequenceClassification.from_config(config)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("method", "network", "as_tuple"),
    [
        (GRAPAPlus, Words, True),
        (LoRA, bert, False),
        slow(GRAPAPlus, bert, False),
        slow(GRAPA, WholeBatch, False),
        *(slow(m, Words, False) for m in (RoutedAdaptCL, H2, GrowBrain, WSN)),
    ],
)
def test_padded_text_keeps_every_promise(method, network, as_tuple):
    method = partial(method, train_mb_size=16, train_epochs=6)
    check_strategy(method, network=network, benchmark=sentences(as_tuple))


@pytest.mark.parametrize(("network", "as_tuple"), [(bert, False), (Words, True)])
def test_text_is_routed_whatever_its_padding(network, as_tuple):
    benchmark = sentences(as_tuple)
    model = h.trained(benchmark, network(), train_epochs=6).model
    x, y, labels = batch(*benchmark.test_stream)
    assert torch.equal(model.route(x), labels)
    assert torch.equal(model(x).argmax(1), y)
    torch.testing.assert_close(model.export()(x), model(x))
    alone = padded([benchmark.test_stream[0].dataset[0]], as_tuple)[0]
    torch.testing.assert_close(model.route_scores(alone)[0], model.route_scores(x)[0])


def test_dicts_work_with_the_plugin_in_a_stock_strategy():
    benchmark = sentences()
    for stream in benchmark.train_stream, benchmark.test_stream:
        for task, experience in enumerate(stream):
            experience.task_labels = [task]
    options = {"plugins": [GRAPAPlusPlugin()], "eval_mb_size": 5, "train_epochs": 6}
    watcher = h.evaluator(accuracy_metrics(stream=True))
    strategy = h.trained(
        benchmark, IsolatedModel(Words()), Naive, evaluator=watcher, **options
    )
    assert list(strategy.eval(benchmark.test_stream).values()) == [1]


@pytest.mark.slow
def test_a_hugging_face_image_model_goes_in_as_it_is():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, num_attention_heads=2, **sizes
    )
    network = partial(transformers.AutoModelForImageClassification.from_config, config)
    method = partial(GRAPAPlus, train_mb_size=16, train_epochs=4)
    check_strategy(method, network=network, benchmark=h.toy([(0, 1, 2), (1, 3)]))


@dataclass
class Output:
    logits: torch.Tensor
    aux: torch.Tensor | None


class Auxiliary(nn.Module):
    """Like GoogLeNet, it has a second classifier in training only."""

    def __init__(self, wrap):
        super().__init__()
        self.body, self.wrap = h.mlp()[:5], wrap
        self.early, self.out = nn.Linear(32, 5), nn.Linear(32, 5)

    def forward(self, x):
        early = self.body[:3](x)
        logits = self.out(self.body[3:](early))
        return self.wrap(logits, self.early(early) if self.training else None)


@pytest.mark.parametrize(
    ("wrap", "parts"),
    [
        (lambda *both: both, lambda output: output),
        (
            lambda a, b: {"out": a, "aux": b},
            lambda output: (output["out"], output["aux"]),
        ),
        (Output, lambda output: (output.logits, output.aux)),
    ],
)
def test_auxiliary_outputs_reach_the_criterion(wrap, parts):
    def criterion(output, y):
        logits, aux = parts(output)
        widths.add(None if aux is None else aux.shape[1])
        return F.cross_entropy(logits, y) + (
            0 if aux is None else F.cross_entropy(aux, y)
        )

    benchmark, widths = h.toy([(0, 1, 2), (1, 6)], count=48), set()
    strategy = h.make(GRAPA, Auxiliary(wrap), criterion=criterion, min_retention=0.9)
    h.check_no_forgetting(strategy, benchmark)
    strategy.eval(benchmark.test_stream)
    assert widths == {3, 2, None}
    exported, (x, y) = strategy.model.export(1), h.tensors(benchmark.test_stream[1])
    assert torch.equal(parts(exported(x))[0], strategy.model(x, 1))
    assert torch.equal(parts(exported.train()(x))[1].argmax(1), y)  # It has learned.
    torch.testing.assert_close(strategy.model.export()(x), strategy.model(x))


def test_a_criterion_for_tensors_gets_the_main_output():
    strategy = h.make(h.quick, Auxiliary(Output), criterion=F.cross_entropy)
    h.check_no_forgetting(strategy, h.toy([(0, 2)], count=32))


def only_the_head():
    net = h.mlp().requires_grad_(False)
    net[5].requires_grad_(True)
    return net


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.down, self.up = nn.Linear(layer.in_features, 4), nn.Linear(4, 32)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def only_adapters():
    net = only_the_head()
    net[1] = Adapted(net[1])
    return net


@pytest.mark.parametrize("network", [only_the_head, only_adapters])
@pytest.mark.parametrize(
    "method", [GRAPAPlus, slow(GRAPA), slow(RoutedAdaptCL), slow(LoRA)]
)
def test_a_mostly_frozen_network_keeps_every_promise(method, network):
    method = partial(method, train_mb_size=16, router=False, train_epochs=4)
    check_strategy(method, network=network, benchmark=h.two_tasks(count=64))


def test_a_frozen_body_is_stored_once():
    model = h.trained(h.two_tasks(count=32), only_the_head(), router=False).model
    usage = model.usage()
    assert [task.private for task in usage.tasks] == [3 * 33, 2 * 33]
    assert usage.used_params == 193 * 32 + 33 * 32 + 5 * 33
    assert "0.0% of 0 shared weights" in str(usage)
    shared_head = h.trained(
        h.two_tasks(count=32), only_the_head(), AdaptCL, alpha=1
    ).model
    assert list(shared_head.ownership()) == ["5.weight"]
