"""Language models learn task after task, and answer without being told which."""

from functools import partial

import pytest
import torch

from avalanche_isolation import IsolatedModel, IsolationError
from avalanche_isolation.benchmarks import (
    appended_benchmark,
    online_stream,
    prepare,
    texts_of,
)
from avalanche_isolation.evaluation.answers import answer_scores
from avalanche_isolation.reuse import grafting
from avalanche_isolation.subnets import prompts
from avalanche_isolation.training import LoRA, check_strategy
from avalanche_isolation.training.baselines import FineTuning, Independent, Joint
from tests import helpers as h
from tests.sequences import tiny

slow = partial(pytest.param, marks=pytest.mark.slow)
runs = pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("LoRA", "llama"),
        *(slow("LoRA", kind) for kind in ("t5", "gpt2")),
        *(slow("Graft", kind) for kind in ("t5", "gpt2")),
        *(slow("GRAPAPlus", kind) for kind in ("t5", "llama")),
    ],
)


@runs
def test_tasks_are_learned_routed_and_never_forgotten(method, kind, trained):
    run = trained(method, kind)
    said = run.model.generate(run.prompts)
    assert answer_scores(said, run.accepted).exact_match > 0.9
    assert said == run.model.generate(run.prompts, run.tasks)
    assert run.model.generate(run.prompts, 0) == run.early != said


@runs
def test_an_answer_does_not_depend_on_its_batch_or_padding(method, kind, trained):
    run = trained(method, kind)
    texts = run.prompts[::8]
    assert [run.model.generate(t) for t in texts] == run.model.generate(run.prompts)[
        ::8
    ]
    x = prepare(texts, run.model.preprocessing)
    start = x["input_ids"].shape[1] * (kind != "t5")
    tokens = run.model.generate(x)
    assert torch.equal(tokens[:, :start], x["input_ids"][:, :start])
    for left in True, False:
        ((rows, padded),) = prompts.by_length(x, left)
        assert torch.equal(run.model.generate(padded)[:, start:], tokens[rows, start:])


@runs
def test_the_router_reads_no_answer(method, kind, trained):
    run = trained(method, kind)
    experience = run.benchmark.test_stream[1]
    with_answers, _, _ = experience.dataset.direct.batch(range(8))
    alone = prepare(texts_of(experience)[0][:8], run.model.preprocessing)
    assert torch.equal(*map(run.model.route_scores, (with_answers, alone)))


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
def test_the_loss_is_the_librarys_on_the_answers_tokens_alone(kind, folders):
    net, data = tiny.network(folders[kind]), tiny.stream(folders[kind]).train_stream[0]
    x, y, _ = data.dataset.direct.batch(range(8))
    objective, total = IsolatedModel(net, objective="generation").objective, 0
    for row, answer in enumerate(y):
        answer = answer[answer != -100][None]
        alone = prompts.prompts_of(data.dataset.direct.batch([row])[0])["input_ids"]
        labels = answer
        if kind != "t5":
            labels = torch.cat([torch.full_like(alone, -100), answer], 1)
            alone = torch.cat([alone, answer], 1)
        total += net(input_ids=alone, labels=labels).loss * answer.numel()
    loss = objective.loss(objective.criterion(), net(**x), y, ())
    torch.testing.assert_close(loss, total / (y != -100).sum())


def test_a_task_stores_nothing_of_the_vocabulary_head(trained):
    model = trained("LoRA", "llama").model
    own = model.predictor.store.get(0)
    assert not own.private and not own.classes
    assert len(own.changes) == 14 and all("proj" in name for name in own.changes)


def test_graft_hides_no_more_of_a_large_generator_than_of_a_smaller_one(
    folders, monkeypatch
):
    def hidden(most):
        monkeypatch.setattr(grafting, "_MOST_WITHOUT_HEAD", most)
        torch.manual_seed(0)
        strategy = tiny.strategy("Graft", tiny.network(folders["llama"]), budget=0.2)
        strategy.train(tiny.stream(folders["llama"]).train_stream[0])
        base = tiny.network(folders["llama"]).state_dict()
        own = strategy.model.export(0).state_dict()
        return sum(int((own[name] != base[name]).sum()) for name in base)

    assert 0 < hidden(1000) <= 0.2 * 1000 < hidden(10**6) / 2


def test_an_unknown_prompt_can_go_to_the_untouched_base(trained, folders):
    run = trained("LoRA", "llama")
    x = prepare(tiny.STRANGERS + run.prompts, run.model.preprocessing)
    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    base = tiny.network(folders["llama"]).generate(**x, **options, eos_token_id=[2, 5])
    tasks = run.model.generate(x, **options)
    either = run.model.generate(x, base_if_unknown=True, **options)
    assert torch.equal(either[:3], base[:3]) and not torch.equal(tasks[:3], base[:3])
    assert (either[3:] == tasks[3:]).all(1).float().mean() > 0.8


def test_a_saved_model_answers_alike_and_can_forget(trained, folders, tmp_path):
    run = trained("LoRA", "llama")
    run.model.save(tmp_path / "model")
    loaded = IsolatedModel.load(tmp_path / "model", tiny.network(folders["llama"]))
    assert loaded.generate(run.prompts) == run.model.generate(run.prompts)
    loaded.forget(1)
    assert loaded.generate(run.prompts) == run.early
    more = appended_benchmark(loaded, folders["llama"].with_name("colours.jsonl"))
    tiny.strategy("LoRA", loaded).train(more.train_stream)
    assert loaded.generate(run.prompts) == run.model.generate(run.prompts)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kind"), [("LoRA", "gpt2"), ("GRAPAPlus", "t5")])
def test_the_promises_hold(method, kind, folders):
    def build(model, optimizer, **options):
        return tiny.strategy(method, model, train_epochs=3, **options)

    benchmark = tiny.stream(folders[kind], test_limit=4)
    check_strategy(
        build, network=partial(tiny.network, folders[kind]), benchmark=benchmark
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", [Independent, FineTuning, Joint])
def test_baselines_train_and_report_token_accuracy(method, folders):
    net, benchmark = tiny.network(folders["gpt2"]), tiny.stream(folders["gpt2"])
    options = {"objective": "generation", "train_epochs": 5, "train_mb_size": 16}
    strategy = method(model=net, optimizer=h.adam(net), **options)
    strategy.eval(benchmark.test_stream)
    strategy.train(benchmark.train_stream)
    found = strategy.eval(benchmark.test_stream)
    first, last = (v for k, v in found.items() if k.startswith("token accuracy_Exp"))
    assert last > 0.9 and (first > 0.9) == (method is not FineTuning)


def test_what_cannot_work_is_refused_before_training(folders):
    with pytest.raises(IsolationError, match=r"cannot generate.*AutoModelForCausalLM"):
        tiny.strategy("LoRA", tiny.network(folders["bert"]))
    with pytest.raises(IsolationError, match="cannot generate text"):
        tiny.stream(folders["bert"])
    net, of_t5 = tiny.network(folders["gpt2"]), tiny.stream(folders["t5"])
    own = tiny.stream(folders["gpt2"]).train_stream
    for method, stream, options, message in (
        ("LoRA", of_t5.train_stream, {}, "for a causal model"),
        (FineTuning, of_t5.train_stream, {}, "for a causal model"),
        ("LoRA", own, {"objective": None}, "objective='generation'"),
        ("LoRA", own, {"target_modules": ["c_atn"]}, "write 'c_attn'"),
        ("LoRA", online_stream(own), {}, "whole experiences"),
        ("Graft", own, {"budget": 0}, "learn nothing"),
    ):
        with pytest.raises(IsolationError, match=message):
            tiny.strategy(method, net, **options).train(stream)


def test_generate_refuses_bad_arguments(trained):
    model = trained("LoRA", "llama").model
    for x, options, message in (
        (["ant"], {"task": 7}, "no such subnetwork"),
        (["ant"], {"task": [0, 1]}, "one for each"),
        (["ant"], {"num_return_sequences": 2}, "one row of tokens"),
        ([3], {}, "reads text"),
        ({"input_ids": [[3]]}, {}, "return_tensors"),
    ):
        with pytest.raises(IsolationError, match=message):
            model.generate(x, **options)
    with pytest.raises(IsolationError, match="name one of the tasks"):
        model.export()
    assert model.generate([]) == []


def test_answers_are_scored_against_the_best_accepted_one():
    said = ["The cat sat.", "a b c d", "Привет", "+"]
    accepted = [["dog", "the cat  sat"], "a c", "привет!", "-"]
    assert answer_scores(said, accepted) == pytest.approx(((2 + 2 / 3) / 4, 0.5))


@pytest.mark.slow
def test_a_real_model_learns_a_task_in_under_a_megabyte(tmp_path):
    name = "distilbert/distilgpt2"
    try:
        net = tiny.library.AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        pytest.skip(f"needs {name}")
    words = "cat dog bird fish horse sheep mouse frog".split()  # noqa: SIM905
    rows = [{"input": f"Say {w}.", "output": f"{w}!"} for w in words]
    (tmp_path / "echo").mkdir()
    tiny.write_rows(tmp_path / "echo" / "train.jsonl", rows[:6])
    tiny.write_rows(tmp_path / "echo" / "test.jsonl", rows[6:])
    benchmark = tiny.stream(name, [tmp_path / "echo"])
    strategy = tiny.strategy(
        LoRA, net, 3e-3, target_modules=["c_attn"], alpha=16, train_epochs=24
    )
    strategy.train(benchmark.train_stream)
    assert strategy.model.generate(["Say cat.", "Say frog."]) == ["cat!", "frog!"]
    assert strategy.model.task_bytes()[0] < 1e6
