"""Whole lives on a device. Each case takes the device and an empty folder."""

from functools import partial
from unittest import mock

import torch
from avalanche.models.cosine_layer import CosineLinear
from avalanche.training import Naive
from torch import nn

from avalanche_isolation import Graft, GRAPAPlus, IsolatedModel
from avalanche_isolation.benchmarks import online_stream
from avalanche_isolation.evaluation import metrics, plots
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.randomness import seeded
from avalanche_isolation.subnets.store import cache
from avalanche_isolation.training import H2, GRAPAPlusPlugin, baselines
from benchmarks.speed.waits import STEPLESS, methods
from tests import helpers as h
from tests.subnets import test_objectives as objectives
from tests.zoo import Recurrent

CPU = torch.device("cpu")


def stream(shape=(3, 4, 4), classes=((0, 1, 2), (1, 3))):
    return h.toy(classes, count=48, shape=shape, noise=0.1)


def network(head=nn.Linear):
    torch.manual_seed(0)
    body = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    hidden = nn.Dropout(0.1), nn.Linear(32, 32), nn.ReLU()
    return nn.Sequential(*body, *hidden, head(32, 4))


def samples(experience, device, count=6):
    rows = [experience.dataset[i][0] for i in range(count)]
    return batches.move(torch.utils.data.default_collate(rows), device)


@torch.no_grad()
def answers(model, data, device, count=None):
    """Each task's output, on the CPU and without a baseline's padding."""
    found = []
    for label, task in enumerate(list(data.test_stream)[:count]):
        output = model.eval()(samples(task, device), label)
        assert output.device.type == device.type
        if not isinstance(model, IsolatedModel):
            output = output[:, : max(task.classes_in_this_experience) + 1]
        found.append(output.cpu())
    return found


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def close(actual, expected):
    """Allows for another device's or batch size's rounding, TF32 included."""
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2, equal_nan=True)


class Life:
    """A stream that is trained and saved, and what then has to work."""

    def __init__(self, method, device, folder, build=network, data=None, **options):
        self.device, self.folder, self.build = device, folder, build
        self.data, self.options = data or stream(), {"train_epochs": 2} | options
        self.method, self.watchers = method, []
        if "objective" not in options:
            self.watchers = [metrics.AccuracyMatrix(), metrics.RoutingAccuracy()]
        watching = h.evaluator(*self.watchers, metrics.Capacity())
        self.strategy = self.fresh(device, evaluator=watching)
        self.model, self.learned = self.strategy.model, []
        for index, experience in enumerate(self.data.train_stream):
            self.strategy.train(experience)
            self.strategy.save(folder / f"run{index}")
            self.results = self.strategy.eval(self.data.test_stream[: index + 1])
            self.learned.append(answers(self.model, self.data, device, index + 1)[-1])
        self.final = self.answers(self.model)
        self.last = folder / f"run{index}"

    def fresh(self, device, **options):
        net = self.build().to(device)
        return h.make(self.method, net, device=device, **self.options | options)

    def answers(self, model, device=None):
        return answers(model, self.data, device or self.device)

    def both_tasks(self):
        """Six samples of each of the first two tasks, with their labels."""
        x, y = (samples(task, self.device) for task in self.data.test_stream[:2])
        joined = torch.cat([x, y]) if torch.is_tensor(x) else None
        if joined is None:
            joined = {key: torch.cat([x[key], y[key]]) for key in x}
        return joined, torch.tensor([0] * 6 + [1] * 6, device=self.device)

    @torch.no_grad()
    def check_mixed_batch(self):
        mixed = self.model(*self.both_tasks()).cpu()
        for rows, own in zip(mixed.split(6), self.final, strict=False):
            close(rows[:, : own.shape[1]], own)

    def check_metrics(self):
        assert self.results["Stored_Bytes/train_phase/train_stream"] > 0
        if self.watchers:
            assert 0 < self.results["ACC/eval_phase/test_stream"] <= 1

    def check_restoring(self):
        for device, compare in (self.device, same), (CPU, close):
            restored = self.fresh(device)
            restored.restore(self.last)
            compare(self.answers(restored.model, device), self.final)

    def check_resuming(self):
        resumed = self.fresh(self.device)
        resumed.restore(self.folder / "run0")
        resumed.eval(self.data.test_stream[:1])  # A baseline's loader draws a seed.
        resumed.train(self.data.train_stream[1:])
        found = self.answers(resumed.model)
        assert all(output.isfinite().all() for output in found)
        return found

    @torch.no_grad()
    def check_routing(self):
        x, _ = self.both_tasks()
        routes, routed = self.model.route(x), self.model(x)
        assert routes.device.type == routed.device.type == self.device.type
        told = self.model(x, routes).cpu().nan_to_num()
        if self.model.predictor.reads(
            [0]
        ):  # The router adds its scores of the classes.
            same(routed.cpu() < -1e3, told < -1e3)
        else:
            same(routed.cpu().nan_to_num(), told)
        close(self.model.export()(x).cpu(), routed.cpu())

    def check_loading(self):
        self.model.save(self.folder / "model")
        for device, compare in (self.device, same), (CPU, close):
            loaded = IsolatedModel.load(self.folder / "model", self.build().to(device))
            compare(self.answers(loaded, device), self.final)
            filled = IsolatedModel(self.build().to(device))
            filled.load_state_dict(self.model.state_dict())
            compare(self.answers(filled, device), self.final)
        same(self.answers(loaded.to(self.device)), self.final)
        close(self.answers(loaded.cpu(), CPU), self.final)

    @torch.no_grad()
    def check_export(self):
        x = samples(self.data.test_stream[1], self.device)
        same(batches.call(self.model.export(1), x).cpu(), self.final[1])

    def check_plots(self):
        records = self.strategy.records
        figures = [
            plots.plot_capacity(self.model.usage()),
            plots.plot_keep_ratios(records),
            plots.plot_ownership(self.model.ownership()),
        ]
        if records[-1].votes:
            figures += [plots.plot_votes(records), plots.plot_probes(records)]
        assert all(figure.axes for figure in figures)

    def check_forgetting_a_task(self):
        self.model.forget(1)
        assert 1 not in self.model.subnetworks
        same(answers(self.model, self.data, self.device, 1), self.final[:1])


def isolated_life(method, device, folder, draws=False, **options):
    life = Life(method, device, folder, **options)
    # AdaptCL and PackNet* answer with one network, which each task changes.
    exact = life.model.predictor.store.sharing.exact
    if exact:
        same(life.final, life.learned)
    life.check_metrics()
    life.check_mixed_batch()
    life.check_routing()
    life.check_restoring()
    resumed = life.check_resuming()
    if device.type == "fake":  # A GPU need not round two runs alike.
        same(resumed, life.final)
    life.check_loading()
    life.check_export()
    if draws:
        life.check_plots()
    if exact:
        same(resumed[0], life.final[0])
        life.check_forgetting_a_task()


def baseline_life(name, device, folder):
    def optimizer(net):  # FairPackNet refuses weight decay.
        return torch.optim.Adam(net.parameters(), 1e-2)

    life = Life(methods()[name], device, folder, train_epochs=3, optimizer=optimizer)
    if name in ("FairPackNet", "Independent"):
        same(life.final, life.learned)
    life.check_metrics()
    life.check_mixed_batch()
    life.check_restoring()
    resumed = life.check_resuming()
    if device.type == "fake":
        same(resumed, life.final)
    other = life.fresh(device)
    other.restore(life.last)
    other.model.load_state_dict(life.model.state_dict())
    same(life.answers(other.model), life.final)


def frozen_features_life(name, device, folder):
    """These baselines have one label space, and no head for each task."""

    def fresh(device):
        return h.make(methods()[name], network().to(device), device=device)

    data = h.toy([(0, 1), (2, 3)], [0, 0], count=48, shape=(3, 4, 4), noise=0.1)
    strategy = fresh(device)
    strategy.train(data.train_stream)
    strategy.eval(data.test_stream)
    strategy.save(folder / "run")
    x, y = h.tensors(data.test_stream[0])
    scores = strategy.model.eval()(x.to(device)).cpu()
    assert (scores.argmax(1) == y).float().mean() > 0.9
    for place, compare in (device, same), (CPU, close):
        restored = fresh(place)
        restored.restore(folder / "run")
        compare(restored.model.eval()(x.to(place)).cpu(), scores)


def online_life(method, device, folder):
    """A boundary is detected in a run that was saved in the middle of a task."""

    def fresh():
        return h.make(method, network().to(device), device=device, train_epochs=1)

    data = h.toy([(0, 1), (2, 3)], [0, 0], count=448, shape=(3, 4, 4), noise=0.1)
    parts, first, resumed = online_stream(data.train_stream, 64), fresh(), fresh()
    first.train(parts[:3])
    first.eval(data.test_stream[:1])
    first.save(folder / "run")
    resumed.restore(folder / "run")
    resumed.train(parts[3:])
    resumed.finish()
    assert len(resumed.boundaries) == 1
    for index, task in enumerate(data.test_stream):
        assert resumed.model.route(samples(task, device)).tolist() == [index] * 6


def life_of(name, method):
    if not hasattr(baselines, name):
        draws = name in ("GRAPA", "AdaptCL", "LoRA")
        return partial(isolated_life, method, draws=draws)
    return partial(frozen_features_life if name in STEPLESS else baseline_life, name)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, image, gain):
        return self.body(image * gain[:, None, None, None])


def dict_inputs(device, folder):
    def rows(index):
        x, y = h.draw(index, (0, 1), 48, (3, 4, 4), 0.1)
        inputs = ({"image": image, "gain": torch.tensor(2.0)} for image in x)
        return list(zip(inputs, y.tolist(), strict=True))

    data = objectives.stream(rows(0), rows(1))
    isolated_life(GRAPAPlus, device, folder, build=TwoInputs, data=data)


def objective_life(objective, device, folder):
    def build():
        torch.manual_seed(0)
        return objectives.network(objective)

    data = objectives.stream(*(objectives.task(objective, i, 48) for i in (0, 1)))
    options = {"build": build, "data": data, "objective": objective}
    isolated_life(methods()["GRAPA"], device, folder, **options)


def without_free_weights(device, folder):
    life = Life(GRAPAPlus, device, folder)
    life.model.save(folder / "small", free_weights=False)
    loaded = IsolatedModel.load(folder / "small", network().to(device))
    same(life.answers(loaded), life.final)
    third = stream(classes=[(0, 1)] * 3).train_stream[2]
    h.make(GRAPAPlus, loaded, device=device).train(third)
    same(life.answers(loaded), life.final)


def beyond_the_cache(device, folder):
    life = Life(GRAPAPlus, device, folder, data=stream(classes=[(0, 1)] * 3))
    with mock.patch.object(cache, "CACHE_BYTES", 0):
        life.model.engine.commit(life.model.engine.store)
        for _ in range(2):  # The second round finds another task in the spare tensors.
            same(life.answers(life.model), life.learned)
        life.check_mixed_batch()


def plugin_in_naive(device, folder):
    """The model is on the CPU until Avalanche moves it."""
    data, model = stream(), IsolatedModel(network())
    strategy = h.make(Naive, model, plugins=[GRAPAPlusPlugin()], device=device)
    strategy.train(data.train_stream[0])
    first = answers(model, data, device, 1)
    strategy.train(data.train_stream[1])
    strategy.eval(data.test_stream)
    same(answers(model, data, device, 1), first)


def random_stream(device, folder):
    module = getattr(torch, device.type)

    def draw():
        return torch.rand(8, device=device).cpu()

    def in_a_trial(users_seed):
        torch.manual_seed(users_seed)
        before = module.get_rng_state()
        with seeded("trial"):
            drawn = draw()
        same(module.get_rng_state(), before)
        return drawn

    same(in_a_trial(1), in_a_trial(2))
    strategy = h.make(GRAPAPlus, network(), device=device, train_epochs=2)
    strategy.train(stream().train_stream[0])
    strategy.save(folder / "run")
    expected = draw()
    h.make(GRAPAPlus, network(), device=device).restore(folder / "run")
    same(draw(), expected)


CASES = {name: life_of(name, method) for name, method in methods().items()} | {
    "online GRAPAPlus": partial(online_life, GRAPAPlus),
    "online Graft": partial(online_life, Graft),
    "dict inputs": dict_inputs,
    "RNN": partial(
        isolated_life, H2, build=partial(Recurrent, nn.RNN), data=stream((2, 6))
    ),
    "cosine head": partial(
        isolated_life, GRAPAPlus, build=partial(network, CosineLinear)
    ),
    "regression": partial(objective_life, "regression"),
    "multilabel": partial(objective_life, "multilabel"),
    "segmentation": partial(objective_life, "segmentation"),
    "without free weights": without_free_weights,
    "beyond the cache": beyond_the_cache,
    "plugin in Naive": plugin_in_naive,
    "random stream": random_stream,
}
