"""A source that is appended to a trained model, and more data for an old task."""

import pytest
import torch
from torch import nn

from avalanche_isolation import GRAPAPlus, IsolatedModel, IsolationError
from avalanche_isolation.benchmarks import (
    appended_benchmark,
    heterogeneous_benchmark,
    named_benchmark,
    prepare,
)
from avalanche_isolation.models import MLP
from tests.benchmarks.helpers import class_folders, named_colours, tensors
from tests.benchmarks.test_tokens import ROWS, by_words, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trained(benchmark, net=None, epochs=1):
    torch.manual_seed(0)
    net = net or MLP(image_size=8)
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    strategy = GRAPAPlus(
        model=net, optimizer=optimizer, train_epochs=epochs, evaluator=None
    )
    strategy.train(benchmark.train_stream)
    return strategy


def digits(*sources, **options):
    options = {"image_size": 8, "train_limit": 100} | options
    return heterogeneous_benchmark(list(sources), **options)


def test_a_loaded_model_takes_its_next_task_with_its_own_preprocessing(tmp_path):
    first = digits("digits", channels=1)
    first.info.preprocessing.update(mean=0.1, std=0.3, resize="nearest")
    trained(first, MLP(image_size=8, in_channels=1)).model.save(tmp_path / "model")
    model = IsolatedModel.load(tmp_path / "model", MLP(image_size=8, in_channels=1))
    more = appended_benchmark(model, class_folders(tmp_path / "pets"))
    x, _, labels = tensors(more.train_stream[0].dataset)
    assert more.info.preprocessing == model.preprocessing and set(labels.tolist()) == {
        1
    }
    every = prepare(sorted(tmp_path.glob("pets/*/*")), model.preprocessing)
    assert all((every == image).flatten(1).all(1).any() for image in x)
    assert trained(more, model).model.subnetworks == {0: 0, 1: 1}


def test_classes_join_a_label_by_name(tmp_path):
    old = class_folders(tmp_path / "old", names=("dog", "émeu noir"))
    new = class_folders(tmp_path / "new", names=("cat", "dog"), start=5)
    model = trained(digits("digits", old, "digits_parity")).model
    more = appended_benchmark(model, new, label=1)
    assert more.info.class_names == ({0: "dog", 2: "cat"},)
    assert named_colours(more)["cat"][0] > 150 > named_colours(more)["dog"][0]
    assert trained(more, model).model.subnetworks == {0: 0, 1: 1, 2: 2, 3: 1}


@pytest.mark.parametrize(("scenario", "first"), [("domain", 0), ("class", 20)])
def test_a_stream_without_labels_keeps_its_label_space(scenario, first):
    model = trained(digits("digits", "digits_turned", scenario=scenario)).model
    (experience,) = appended_benchmark(model, "digits_coloured").train_stream
    assert experience.task_label == 0
    assert experience.classes_in_this_experience == list(range(first, first + 10))
    apart = appended_benchmark(model, "digits_coloured", scenario="task")
    assert apart.train_stream[0].task_label == 1


def test_more_classes_improve_a_task_leave_the_others_and_can_be_undone():
    benchmark = digits(
        "digits", "digits_parity", classes=[range(5), None], train_limit=400
    )
    strategy = trained(benchmark, epochs=4)
    model = strategy.model.eval()
    x, y, _ = tensors(digits("digits").test_stream[0].dataset)
    before = [model(x, label) for label in (0, 1)]
    more = appended_benchmark(
        model, "digits", label=0, classes=range(5, 10), train_limit=400
    )
    strategy.train(more.train_stream)
    assert (model.eval()(x, 0).argmax(1) == y).float().mean() > 0.9
    assert torch.equal(model(x, 1), before[1])
    model.forget(2)
    assert torch.equal(model(x, 0), before[0])


def test_another_objective_is_kept():
    benchmark = named_benchmark("digits-regression", image_size=8, train_limit=64)
    model = IsolatedModel(MLP(image_size=8), objective="regression")
    more = appended_benchmark(trained(benchmark, model).model, "digits_pen", label=2)
    assert more.info.objective == "regression" and more.train_stream[0].task_label == 2


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(6, 8), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.embedding(input_ids)[:, 0])


def test_text_keeps_its_length_and_asks_for_a_tokenizer_that_is_code(tmp_path):
    table = write(tmp_path / "animals.csv", ROWS)
    first = heterogeneous_benchmark([table], tokenizer=by_words, max_length=3)
    model = trained(first, Words()).model
    with pytest.raises(IsolationError, match="pass it as tokenizer="):
        appended_benchmark(model, table)
    more = appended_benchmark(model, table, tokenizer=by_words)
    assert tensors(more.train_stream[0].dataset)[0]["input_ids"].shape[1] == 3


def test_what_cannot_fit_the_model_is_refused():
    with pytest.raises(IsolationError, match="holds no task"):
        appended_benchmark(IsolatedModel(MLP()), "digits")
    model = trained(digits("digits", "digits_turned", scenario="class")).model
    for options, said in [
        ({"label": 3}, r"choose from \[0\]"),
        ({"image_size": 16}, "the model fixes it"),
        ({"label": 0}, "several classes of one name"),
        ({"scenario": "tasks"}, "not a choice"),
    ]:
        with pytest.raises(IsolationError, match=said):
            appended_benchmark(model, "digits", **options)
