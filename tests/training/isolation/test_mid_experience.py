"""What plugins, other threads and failures do while an experience is in training."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import AGEMPlugin, LRSchedulerPlugin

from avalanche_isolation import GRAPA, AdaptCL, IsolationError
from tests import helpers as h


def at(callback, action, experience=1):
    """A plugin that acts in one callback of one experience."""

    def act(self, strategy, **kwargs):
        if strategy.clock.train_exp_counter == experience:
            action(strategy)

    return type("Acting", (SupervisedPlugin,), {callback: act})()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda s: s.model.forget(0), "forget: an experience is in training"),
        (lambda s: s.model.double().float(), "converted or loaded"),
        (lambda s: s.save("never"), "save: an experience is in training"),
    ],
)
@pytest.mark.parametrize("callback", ["after_training_epoch", "after_training_exp"])
def test_changing_the_model_is_refused(action, message, callback):
    benchmark = h.two_tasks(count=32)
    strategy = h.make(h.quick, h.mlp(), plugins=[at(callback, action)])
    with pytest.raises(IsolationError, match=message):
        strategy.train(benchmark.train_stream)
    assert strategy.model.subnetworks == {0: 0}
    assert h.accuracy(strategy.model, benchmark, 0) == 1


def test_saving_the_model_warns_of_the_missing_task(tmp_path):
    plugin = at("after_training_exp", lambda s: s.model.save(tmp_path / "model"))
    with pytest.warns(UserWarning, match="the file lacks it"):
        h.trained(h.two_tasks(count=32), h.mlp(), plugins=[plugin])


def test_another_thread_is_routed_among_finished_tasks():
    benchmark, seen = h.two_tasks(labels=[0, 0]), []

    def ask(strategy):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(h.logits, strategy.model, benchmark, 0).result())

    model = h.trained(benchmark, plugins=[at("after_training_epoch", ask)]).model
    assert len(seen) == 3
    assert all(torch.equal(each, h.own_logits(model, benchmark, 0)) for each in seen)


def test_an_interruption_after_freezing_counts_the_experience():
    def interrupt(strategy):
        if strategy.model.subnetworks:
            raise KeyboardInterrupt

    plugin = at("after_eval_iteration", interrupt, 0)
    strategy = h.make(h.quick, h.mlp(), plugins=[plugin], eval_every=0)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(h.two_tasks().train_stream[0])
    assert (strategy.clock.train_exp_counter, len(strategy.records)) == (1, 1)


def test_a_failed_first_experience_gives_the_network_back():
    benchmark, net = h.two_tasks(), h.mlp()
    strategy = h.make(h.quick, net, plugins=[h.Interrupt(3)])
    with pytest.raises(KeyboardInterrupt):
        strategy.train(benchmark.train_stream[0])
    torch.testing.assert_close(net.state_dict(), h.mlp().state_dict(), rtol=0, atol=0)
    net[1].requires_grad_(False)
    h.check_no_forgetting(strategy, benchmark)
    assert list(strategy.model.ownership()) == ["3.weight"]
    net[3].requires_grad_(False)
    with pytest.raises(IsolationError, match=r"3\.weight: it was frozen after"):
        strategy.train(benchmark.train_stream[0])


def test_retraining_after_a_stop_uses_the_peak_of_a_warm_up():
    def prune_and_stop(strategy):
        if strategy.clock.train_exp_epochs == 1:
            strategy.stop_training()
            before.append(strategy.model.module[5].bias.detach().clone())

    net, before = h.mlp(), []
    optimizer = h.adam(net)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: min(epoch, 1))
    plugins = [
        LRSchedulerPlugin(warm_up),
        at("after_training_epoch", prune_and_stop, 0),
    ]
    options = {"optimizer": lambda _: optimizer, "plugins": plugins, "train_epochs": 9}
    model = h.trained(h.toy([(0, 1, 2)]), net, **options).model
    assert not torch.equal(model.export(torch.tensor(0))[5].bias, before[0])


def test_a_loader_that_a_plugin_made_survives_pruning():
    def replace(strategy):
        few = strategy.adapted_dataset.subset(range(16))
        strategy.dataloader = type(strategy.dataloader)(few, batch_size=16)

    plugin = at("before_training_exp", replace, 0)
    strategy = h.trained(h.toy([(0, 1)]), h.mlp(), GRAPA, plugins=[plugin])
    assert strategy.clock.train_iterations == 3


def test_grapa_warns_when_a_loaded_model_has_no_gradients():
    benchmark = h.two_tasks(count=32)
    strategy = h.make(h.quick, h.mlp())
    strategy.train(benchmark.train_stream[0])
    with pytest.warns(UserWarning, match="every vote is no"):
        h.make(GRAPA, strategy.model).train(benchmark.train_stream[1])


def test_gem_is_refused():
    with pytest.raises(IsolationError, match="AGEMPlugin"):
        h.make(GRAPA, h.mlp(), plugins=[AGEMPlugin(4, 4)])


def test_batch_statistics_answer_a_single_sample():
    benchmark = h.toy([(0, 1)])
    model = h.trained(benchmark, method=AdaptCL, batch_statistics=True).model
    x, y = h.tensors(benchmark.test_stream[0])
    assert [int(model(row[None]).argmax()) for row in x[:4]] == y[:4].tolist()
