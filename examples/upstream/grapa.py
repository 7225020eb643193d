"""GRAPA: parameter isolation that reuses and allocates weights task by task.

"Parameter-efficient Continual Learning for Enhancing Plasticity without Forgetting
under Limited Model Capacity", CVPR 2026. This follows a third party's note on the
paper. Constants that are marked "ours" settle what the note leaves open.
"""

import copy
import itertools
import math
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

import gymnasium
import numpy as np
import torch
from avalanche.benchmarks import OnlineCLExperience
from avalanche.core import SupervisedPlugin
from avalanche.models import (
    IncrementalClassifier,
    MultiHeadClassifier,
    MultiTaskModule,
    avalanche_forward,
)
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils.data import DataLoader

FREE = -1  # The owner of a weight that no finished task has taken.
SHARED_LAYERS = (nn.Linear, _ConvNd, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)
DYNAMIC_HEADS = (IncrementalClassifier, MultiHeadClassifier)
ETA = 0.6  # A probe that keeps less of the accuracy is punished.
EXPLORATION = 0.2  # The share of the agent's actions that are uniformly random.
TINY = 0.04  # Ours: layers that together have this share at most are never pruned.
VOTE_EPOCHS = 3  # Ours: the fewest in which a majority differs from unanimity.
HELD_OUT = 0.1  # Ours: the share of an experience that scores the probes.
DESCRIBED = 256  # Ours: so many held-out samples describe a task to the agent.
PROBE_EPOCHS = 0.25  # Ours: a pruned copy retrains for so long.
MIN_STEPS, MAX_STEPS, PATIENCE = 6, 20, 4  # Of a search; the first and last are ours.
LOWEST_RATE, HIGHEST_RATE = 0.01, 0.99  # Ours: a task neither takes all nor nothing.
HIDDEN = 56  # The agent then has the note's size, about 7,000 parameters.
AGENT_LR, ENTROPY_BONUS = 3e-3, 1e-3  # Ours: it has few steps in which to learn.
DISCOUNT = 0.5  # Ours: a probe changes the next observation, not the next reward.
LARGEST_LOG = 4.0  # Ours: of the policy's parameters, lest it narrow to a point.


class _SharedWeight(nn.Module):
    """The record of one weight tensor that the tasks divide among them."""

    def __init__(self, name: str, weight: Tensor):
        super().__init__()
        self.name = name
        # A free entry holds its initial value, and an owned one its final value.
        self.register_buffer("values", weight.detach().clone())
        self.register_buffer("owner", torch.full_like(weight, FREE, dtype=torch.int16))
        self.register_buffer("gradient", torch.zeros_like(weight))  # The owner's.
        # The task in training changes the entries `trained`, and sees `fixed` else.
        self.register_buffer("trained", self.owner == FREE)
        self.register_buffer("fixed", torch.zeros_like(weight))

    def seen(self, owners: Sequence[int]) -> Tensor:
        """The tensor with zeros in place of all that ``owners`` do not own."""
        return self.values * torch.isin(self.owner, self.owner.new_tensor(owners))

    def cosine(self, owner: int, gradient: Tensor) -> float:
        """Compare with the stored gradient of ``owner``; a zero one gives 0."""
        old, new = (g[self.owner == owner].double() for g in (self.gradient, gradient))
        return float((old @ new / (old.norm() * new.norm())).nan_to_num(0))


class GRAPAModel(MultiTaskModule):
    """A network that holds one subnetwork for each task label.

    The tasks divide the weights of linear, convolutional, embedding, recurrent and
    attention layers. Each has its own tiny layers, biases, norms and head, which is a
    dynamic classifier or else the last ``nn.Linear``. Finished tasks are computed
    from records that no optimizer holds, so their outputs never change.

    :param network: A single-head or multi-head classifier.
    :raises ValueError: If its weights cannot be divided.
    """

    def __init__(self, network: nn.Module):
        super().__init__()
        self.network = network
        modules = dict(network.named_modules())
        heads = [n for n, m in modules.items() if isinstance(m, DYNAMIC_HEADS)]
        linear = [n for n, m in modules.items() if isinstance(m, nn.Linear)]
        self.heads = heads or linear[-1:]
        layers = []
        for name, weight in network.named_parameters():
            path, _, leaf = name.rpartition(".")
            computed = leaf in ("weight_v", "weight_orig") or "parametrizations" in path
            if computed or nn.parameter.is_lazy(weight):
                raise ValueError(
                    f"GRAPA cannot mask {name}, which is lazy or reparametrised. Run "
                    "a batch through a lazy layer, and remove weight or spectral norm."
                )
            shared = isinstance(modules[path], SHARED_LAYERS) and weight.dim() > 1
            if shared and weight.requires_grad and not self._in_head(name):
                layers.append(_SharedWeight(name, weight))
        if not layers:
            raise ValueError(
                "GRAPA has no weights to divide. Give it a network with a trainable "
                "linear or convolutional layer below the head."
            )
        layers.sort(key=lambda layer: layer.values.numel())
        sizes = np.cumsum([layer.values.numel() for layer in layers])
        tiny = int((sizes <= TINY * sizes[-1]).sum())
        self.tiny = {layer.name: layer.values.numel() for layer in layers[:tiny]}
        self.layers = nn.ModuleList(layers[tiny:])
        self.tasks: Dict[int, dict] = {}  # The finished ones, by task label.
        self.initial: Dict[str, Tensor] = {}  # What a task's own tensors start from.
        self.reused: Dict[str, List[int]] = {}  # By the task in training.
        self.pruned = False

    def get_extra_state(self):
        """Put the tasks in ``state_dict``, and what early stopping must roll back."""
        return dict(self.tasks), self.initial, self.reused, self.pruned

    def set_extra_state(self, state):
        tasks, self.initial, self.reused, self.pruned = state
        self.tasks = dict(tasks)

    def forward(self, x: Tensor, task_labels):
        """Compute a batch of one task with that task's subnetwork."""
        if not isinstance(task_labels, Tensor):
            return super().forward(x, task_labels)
        if (task_labels != task_labels[0]).any():
            raise ValueError(
                "A batch mixes tasks, and GRAPA runs one at a time. Give each task an "
                "experience, and remove any replay: finished tasks cannot change."
            )
        return self.forward_single_task(x, int(task_labels[0]))

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        """Use a finished task's subnetwork, or else the network as it stands."""
        labels = torch.full((len(x),), task_label, device=x.device)
        if task_label not in self.tasks:
            return avalanche_forward(self.network, x, labels)
        task = self.tasks[task_label]
        tensors = {name: own.to(x.device) for name, own in task["own"].items()}
        for layer in self.layers:
            tensors[layer.name] = layer.seen(task["owners"][layer.name])
        inputs = (x, labels) if isinstance(self.network, MultiTaskModule) else (x,)
        modes = {module: module.training for module in self.network.modules()}
        try:
            output = torch.func.functional_call(self.network.eval(), tensors, inputs)
        finally:
            for module, mode in modes.items():
                module.training = mode
        return output[:, : task["width"]]  # Later heads make Avalanche pad it with 0.

    def _in_head(self, name: str) -> bool:
        return any(not head or name.startswith(head + ".") for head in self.heads)

    def _weights(self) -> Iterator:
        parameters = dict(self.network.named_parameters())
        return ((layer, parameters[layer.name]) for layer in self.layers)

    def _own_tensors(self) -> Dict[str, Tensor]:
        tensors = [*self.network.named_parameters(), *self.network.named_buffers()]
        shared = {layer.name for layer in self.layers}
        return {name: t.detach() for name, t in tensors if name not in shared}

    @torch.no_grad()
    def start(self, reused: Dict[str, List[int]]) -> None:
        """Reset the network for a new task, which trains all free weights.

        :param reused: For each shared weight, the older tasks whose entries it sees.
        """
        own = self._own_tensors()
        if not self.reused:  # The network may have been loaded since it was wrapped.
            grows = any(isinstance(m, DYNAMIC_HEADS) for m in self.network.modules())
            names = [name for name in own if not (grows and self._in_head(name))]
            self.initial = {name: own[name].clone() for name in names}
            for layer, weight in self._weights():
                layer.values.copy_(weight)
        for name, value in self.initial.items():
            own[name].copy_(value)
        for layer, weight in self._weights():
            layer.trained = layer.owner == FREE
            layer.fixed = layer.seen(reused[layer.name])
            weight.copy_(layer.values.where(layer.trained, layer.fixed))
        self.reused, self.pruned = reused, False

    def mask_gradients(self) -> Dict[str, Tensor]:
        """Zero the gradients of untrained entries, and return them as they were."""
        whole = {}
        for layer, weight in self._weights():
            if weight.grad is not None:
                whole[layer.name] = weight.grad
                weight.grad = weight.grad * layer.trained
        return whole

    @torch.no_grad()
    def restore_fixed(self) -> None:
        """Undo what momentum and weight decay did to the untrained entries."""
        for layer, weight in self._weights():
            weight.copy_(weight.where(layer.trained, layer.fixed))

    @torch.no_grad()
    def prune(self, rate: float) -> None:
        """Set free the share ``rate`` of the trained entries, the smallest first.

        One rate for all layers would starve the small ones. So the tiny layers' copies
        count as kept, and the others divide the rest as the roots of their sizes.
        """
        free = {layer: int(layer.trained.sum()) for layer in self.layers}
        copies = sum(self.tiny.values())
        room = max(sum(free.values()) - len(self.tasks) * copies + copies, copies)
        total = math.ceil(max((1 - rate) * room - copies, (1 - rate) * room / 2))
        for layer, weight in sorted(self._weights(), key=lambda pair: free[pair[0]]):
            roots, own = sum(size**0.5 for size in free.values()), free.pop(layer)
            # No layer gives more than two tasks would take, lest it run out first.
            count = int(min(total * own**0.5 / roots, max(own * (1 - rate**2), 1)))
            total -= count
            sizes = weight.abs().masked_fill(~layer.trained, -1).flatten()
            kept = torch.zeros_like(sizes, dtype=torch.bool)
            kept[sizes.topk(max(count, 1)).indices] = True
            layer.trained = layer.trained & kept.view(weight.shape)
        self.restore_fixed()
        self.pruned = True

    @torch.no_grad()
    def freeze(self, label: int, width: int, gradients: Dict[str, Tensor]) -> None:
        """Finish the task in training, whose outputs have ``width`` columns."""
        if not all(weight.isfinite().all() for weight in self.network.parameters()):
            for name, module in self.network.named_modules():
                if self._in_head(name + ".") and isinstance(module, nn.Linear):
                    module.reset_parameters()  # `start` leaves a dynamic head alone.
            raise ValueError(
                f"Task {label} has weights that are NaN or infinite; finished tasks "
                "are intact. Lower the learning rate and train it again."
            )
        index = len(self.tasks)
        for layer, weight in self._weights():
            layer.owner[layer.trained] = index
            layer.values = weight.where(layer.trained, layer.values)
            layer.gradient = gradients[layer.name].where(layer.trained, layer.gradient)
        own = {name: t.cpu().clone() for name, t in self._own_tensors().items()}
        for older in list(self.tasks.values())[-1:]:  # Older heads need no new copy.
            known = [(n, t) for n, t in older["own"].items() if n in own]
            own.update({n: t for n, t in known if t.cpu().equal(own[n])})
        self.initial = {**self.initial, **{name: own[name] for name in self.tiny}}
        owners = {name: [*reused, index] for name, reused in self.reused.items()}
        self.tasks[label] = {"own": own, "owners": owners, "width": width}


class Probe(NamedTuple):
    """One step of a search."""

    rate: float
    accuracy: float
    reward: float


class PruningEnv(gymnasium.Env):
    r"""An action is a pruning rate :math:`\rho`, and a step measures what it costs.

    With :math:`\delta` the share of the accuracy that is kept, the reward is -1 if
    :math:`\delta < \eta` and :math:`\delta^\alpha \rho^\beta` otherwise.

    :param evaluate: Gives the accuracy, from 0 to 1, after pruning at a rate.
    :param base_accuracy: The accuracy before pruning.
    :param descriptors: Three numbers from 0 to 1 that describe the task. They follow
        the previous rate and accuracy in an observation.
    """

    def __init__(
        self,
        evaluate: Callable[[float], float],
        base_accuracy: float,
        descriptors: Sequence[float],
        alpha: float,
        beta: float,
    ):
        self.observation_space = gymnasium.spaces.Box(0, 1, (5,), np.float32)
        self.action_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
        self.evaluate, self.base_accuracy = evaluate, base_accuracy
        self.descriptors, self.alpha, self.beta = descriptors, alpha, beta
        self.probes: List[Probe] = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.probes = []
        return np.array([0, self.base_accuracy, *self.descriptors], np.float32), {}

    def step(self, action):
        rate = min(max(float(action[0]), LOWEST_RATE), HIGHEST_RATE)
        accuracy = self.evaluate(rate)
        delta = accuracy / self.base_accuracy if self.base_accuracy else 1.0
        reward = -1.0 if delta < ETA else delta**self.alpha * rate**self.beta
        self.probes.append(Probe(rate, accuracy, reward))
        steps, best = len(self.probes), np.argmax([p.reward for p in self.probes])
        stalled = bool(steps >= MIN_STEPS and steps - 1 - best >= PATIENCE)
        observation = np.array([rate, accuracy, *self.descriptors], np.float32)
        return observation, reward, stalled, steps >= MAX_STEPS, {}


class A2CAgent(nn.Module):
    """A Beta policy over pruning rates and a value function, updated at each step."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(5, HIDDEN),
                nn.Tanh(),
                nn.Linear(HIDDEN, HIDDEN),
                nn.Tanh(),
                nn.Linear(HIDDEN, outputs),
            )
            for outputs in (2, 1)
        )
        self.optimizer = torch.optim.Adam(self.parameters(), AGENT_LR)

    def run_episode(self, env: gymnasium.Env) -> None:
        """Act and learn until the episode ends."""
        state, ended, cut = torch.as_tensor(env.reset()[0]), False, False
        while not (ended or cut):
            logs = self.actor(state).clamp(max=LARGEST_LOG)
            policy = torch.distributions.Beta(*1 + logs.exp())
            action = torch.rand(()) if torch.rand(()) < EXPLORATION else policy.sample()
            action = action.clamp(1e-4, 1 - 1e-4)  # The density is 0 at either end.
            observation, reward, ended, cut, _ = env.step(action.numpy()[None])
            value, state = self.critic(state), torch.as_tensor(observation)
            # The early exit is a time limit, so the last step has a future too.
            advantage = reward + DISCOUNT * self.critic(state).detach() - value
            # The density of the mixture, so that random actions bias nothing.
            density = EXPLORATION + (1 - EXPLORATION) * policy.log_prob(action).exp()
            loss = advantage.square() - density.log() * advantage.detach()
            self.optimizer.zero_grad()
            (loss - ENTROPY_BONUS * policy.entropy()).backward()
            self.optimizer.step()


def _describe(classes: int, x: Tensor, features: Tensor, y: Tensor) -> List[float]:
    """Give the number of classes, sample complexity and separability, from 0 to 1.

    The last two are ours: the inputs' effective rank over the highest possible, and
    the share of the features' variance that lies between the classes.
    """
    x, features = (t.reshape(len(y), -1).double() for t in (x, features))
    x, features = x - x.mean(0), features - features.mean(0)
    values = torch.linalg.svdvals(x)
    rank = torch.special.entr(values / values.sum()).sum().exp()
    groups = [features[y == label] for label in y.unique()]
    between = sum(len(group) * group.mean(0).square().sum() for group in groups)
    shares = rank / min(len(y) - 1, x.shape[1]), between / features.square().sum()
    shares = [float(share.nan_to_num(0)) for share in shares]
    return [min(value, 1.0) for value in (math.log10(classes) / 3, *shares)]


class GRAPAPlugin(SupervisedPlugin):
    """:class:`GRAPA` as a plugin, for a strategy whose model is a :class:`GRAPAModel`.

    Put it after your own plugins. They see the strategy's epochs, and not the vote or
    the search, which train copies with the strategy's optimizer and criterion.

    :param post_prune_epochs: How many of ``train_epochs`` follow pruning; by default
        a third. If none is left for that, the task retrains outside the loop.
    :param alpha: The exponent of the retained accuracy in the reward.
    :param beta: The exponent of the pruning rate in the reward.
    :ivar cosines: For each task label, weight and older task, those of the vote.
    :ivar probes: For each task label, the steps of its search.
    """

    def __init__(
        self,
        *,
        post_prune_epochs: Optional[int] = None,
        alpha: float = 5.0,
        beta: float = 1.5,
    ):
        super().__init__()
        if not (alpha >= 0 and beta >= 0):
            raise ValueError(f"alpha={alpha} and beta={beta} must not be negative.")
        self.post_prune_epochs, self.alpha, self.beta = post_prune_epochs, alpha, beta
        self.agent = A2CAgent()
        self.cosines: Dict[int, Dict[str, np.ndarray]] = {}
        self.probes: Dict[int, List[Probe]] = {}

    def before_train_dataset_adaptation(self, strategy, **kwargs):
        model, after = strategy.model, self.post_prune_epochs
        if not isinstance(model, GRAPAModel):
            raise ValueError("GRAPAPlugin needs model=GRAPAModel(your_network).")
        if after is not None and after not in range(1, strategy.train_epochs):
            raise ValueError(
                f"post_prune_epochs={after} leaves no epoch before or after pruning. "
                "Make it at least 1 and less than train_epochs."
            )
        self.before_eval_dataset_adaptation(strategy)
        labels = sorted(set(strategy.experience.task_labels))
        if len(labels) != 1 or isinstance(strategy.experience, OnlineCLExperience):
            raise ValueError(
                "GRAPA learns a whole task at once, and this experience is online or "
                f"mixes tasks (its labels are {labels}). Give each task an experience."
            )
        self._label = int(labels[0])
        if self._label in model.tasks:
            raise ValueError(
                f"Task {self._label} is finished, and GRAPA needs a new task label for "
                "each experience. Build the benchmark with return_task_id=True."
            )
        if full := [a.name for a in model.layers if not (a.owner == FREE).any()]:
            raise ValueError(
                f"No weights are free in {', '.join(full)}; finished tasks are intact. "
                "Start again with a wider network, or a higher beta."
            )

    def before_eval_dataset_adaptation(self, strategy, **kwargs):
        # A validation split drops the experience's labels, but not those of its data.
        if not hasattr(strategy.experience, "task_labels"):
            own = strategy.experience = copy.copy(strategy.experience)
            own.task_labels = list(set(own.dataset.targets_task_labels))
            own.classes_in_this_experience = sorted(set(own.dataset.targets))

    def after_train_dataset_adaptation(self, strategy, **kwargs):
        self._whole = strategy.adapted_dataset
        rows = torch.randperm(len(self._whole)).tolist()
        least, size = math.ceil(len(rows) * HELD_OUT), strategy.train_mb_size
        # Leave no last batch of one sample, on which BatchNorm and `squeeze` fail.
        counts = range(least, least + 3)
        count = min(counts, key=lambda n: 1 in (n % size, (len(rows) - n) % size))
        self._held_out = self._whole.subset(rows[:count]).eval()
        strategy.adapted_dataset = self._whole.subset(rows[count:] or rows)

    def before_training_exp(self, strategy, **kwargs):
        model = strategy.model
        strategy._stop_training = False  # A stop in the last epoch leaves it set.
        strategy.optimizer.state.clear()
        self._loader = strategy.dataloader
        older = list(range(len(model.tasks)))
        model.start({layer.name: older for layer in model.layers})
        if older:
            model.start(self.vote(strategy, older))

    def before_training_epoch(self, strategy, **kwargs):
        epochs = strategy.train_epochs
        before = max(epochs - (self.post_prune_epochs or max(epochs // 3, 1)), 1)
        if strategy.clock.train_exp_epochs == before and not strategy._stop_training:
            self._prune(strategy, **kwargs)

    def after_backward(self, strategy, **kwargs):
        strategy.model.mask_gradients()

    def after_update(self, strategy, **kwargs):
        strategy.model.restore_fixed()

    def after_training_exp(self, strategy, **kwargs):
        model = strategy.model
        if not model.pruned:  # It had one epoch, stopped early or was rolled back.
            self._prune(strategy, **kwargs)
            epochs = self.post_prune_epochs or strategy.train_epochs / 3
            self._fit(strategy, model, strategy.optimizer, epochs)
        # This pass also brings the norms' statistics up to date with the weights.
        gradients = self._fit(strategy, model, optimizer=None)
        model.freeze(self._label, self._answer(strategy, model)[1].shape[1], gradients)
        self._whole = self._held_out = self._loader = None

    def _prune(self, strategy, **kwargs) -> None:
        strategy.dataloader = self._loader  # Early stopping can undo a first pruning.
        strategy.model.prune(self.search(strategy))
        # The held-out samples rejoin, unless another plugin supplies the loader.
        strategy.adapted_dataset = self._whole
        strategy.make_train_dataloader(**kwargs)
        if type(strategy.dataloader) is not type(self._loader):
            strategy.dataloader = self._loader

    def _fit(self, strategy, model, optimizer, epochs: float = 1) -> Dict[str, Tensor]:
        """Train without plugins, and return the shared weights' mean gradients."""
        steps = max(1, round(epochs * len(strategy.dataloader)))
        batches = itertools.chain.from_iterable([strategy.dataloader] * steps)
        means = {layer.name: torch.zeros_like(layer.values) for layer in model.layers}
        model.train()
        # Statistics from before pruning mislead, so take the mean of these batches.
        norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.training]
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
        for batch in itertools.islice(batches, steps):
            x, y, *_, labels = (tensor.to(strategy.device) for tensor in batch)
            model.zero_grad()
            strategy._criterion(model(x, labels), y).backward()
            for name, gradient in model.mask_gradients().items():
                means[name] += gradient / steps
            if optimizer is not None:
                optimizer.step()
                model.restore_fixed()
        for norm, momentum in zip(norms, momenta):
            norm.momentum = momentum
        return means

    @torch.no_grad()
    def _answer(self, strategy, model) -> List[Tensor]:
        """Give the held-out inputs, the outputs and the targets."""
        data, size, rows = self._held_out, strategy.train_mb_size, []
        model.eval()
        for x, y, *_ in DataLoader(data, size, collate_fn=data.collate_fn):
            rows.append((x, model(x.to(strategy.device), self._label).cpu(), y))
        model.train()
        return [torch.cat(column) for column in zip(*rows)]

    def _scratch(self, strategy):
        """Copy the model, and the optimizer without its momentum."""
        model, optimizer = copy.deepcopy((strategy.model, strategy.optimizer))
        optimizer.state.clear()
        return model, optimizer

    def vote(self, strategy, older: List[int]) -> Dict[str, List[int]]:
        """Reuse an older task's part of a weight if the gradients mostly agree."""
        model, optimizer = self._scratch(strategy)
        cosines = {a.name: np.zeros((len(older), VOTE_EPOCHS)) for a in model.layers}
        for epoch in range(VOTE_EPOCHS):
            means = self._fit(strategy, model, optimizer)
            for layer in model.layers:
                mean = means[layer.name]
                cosines[layer.name][:, epoch] = [layer.cosine(i, mean) for i in older]
        self.cosines[self._label] = cosines
        return {
            name: np.flatnonzero((values > 0).sum(1) > VOTE_EPOCHS / 2).tolist()
            for name, values in cosines.items()
        }

    def search(self, strategy) -> float:
        """Let the agent try pruning rates on copies, and return the best one."""
        seed, features = int(torch.randint(2**31, ())), []
        gpus = [strategy.device] if strategy.device.type == "cuda" else []

        def accuracy(outputs: Tensor, y: Tensor) -> float:
            return float((outputs.argmax(1) == y).double().mean())

        def evaluate(rate: float) -> float:
            model, optimizer = self._scratch(strategy)
            model.prune(rate)
            with torch.random.fork_rng(gpus):  # Every rate gets the same batches.
                torch.manual_seed(seed)
                self._fit(strategy, model, optimizer, PROBE_EPOCHS)
            return accuracy(*self._answer(strategy, model)[1:])

        base, _ = self._scratch(strategy)
        for head in base.heads[:1]:
            base.network.get_submodule(head).register_forward_pre_hook(
                lambda _, inputs: features.append(inputs[0].cpu())
            )
        x, outputs, y = self._answer(strategy, base)
        described = (t[:DESCRIBED] for t in (x, torch.cat(features or [outputs]), y))
        classes = len(strategy.experience.classes_in_this_experience)
        task = accuracy(outputs, y), _describe(classes, *described)
        env = PruningEnv(evaluate, *task, alpha=self.alpha, beta=self.beta)
        self.agent.run_episode(env)
        self.probes[self._label] = env.probes
        # If every probe was punished, the most accurate one wins.
        return max(env.probes, key=lambda probe: (probe.reward, probe.accuracy)).rate


class GRAPA(SupervisedTemplate):
    """Each task reuses older weights by a gradient vote, and searches for its size.

    A task sees an older task's part of a layer if their gradients mostly agree. It
    trains all free weights, is pruned at the rate that an A2C agent finds best,
    retrains and is frozen. Training and evaluation both need task labels.

    :param model: A classifier. It is wrapped in a :class:`GRAPAModel` unless it is one.
    :param post_prune_epochs: See :class:`GRAPAPlugin`, as for ``alpha`` and ``beta``.
    :param base_kwargs: The other arguments of :class:`SupervisedTemplate`.
    :ivar grapa: The plugin, which records the votes and the probes.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        post_prune_epochs: Optional[int] = None,
        alpha: float = 5.0,
        beta: float = 1.5,
        plugins: Optional[Sequence[SupervisedPlugin]] = None,
        **base_kwargs,
    ):
        self.grapa = GRAPAPlugin(
            post_prune_epochs=post_prune_epochs, alpha=alpha, beta=beta
        )
        super().__init__(
            model=model if isinstance(model, GRAPAModel) else GRAPAModel(model),
            optimizer=optimizer,
            plugins=[*(plugins or ()), self.grapa],
            **base_kwargs,
        )


__all__ = ["GRAPA", "GRAPAModel", "GRAPAPlugin"]
