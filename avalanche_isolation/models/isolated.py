"""The wrapper that holds many tasks in one unedited network."""

from __future__ import annotations

import math
import operator
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from avalanche.benchmarks import CLExperience
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_isolation._errors import IsolationError, raise_any, refusal
from avalanche_isolation._files import user_path
from avalanche_isolation.engine import state, state_dict
from avalanche_isolation.engine.graph import RoutedGraph
from avalanche_isolation.engine.model import Engine
from avalanche_isolation.engine.predictor import Predictor
from avalanche_isolation.models.backbones import network_for
from avalanche_isolation.models.backbones.text import stored_tokenizer
from avalanche_isolation.models.dynamic import hold_still, relabel
from avalanche_isolation.models.sequences import answering
from avalanche_isolation.models.sequences.export import export_task
from avalanche_isolation.routing import ClassStatistics, Router
from avalanche_isolation.subnets import batches
from avalanche_isolation.subnets.batches import Inputs
from avalanche_isolation.subnets.head_search import HeadPaths
from avalanche_isolation.subnets.io import files
from avalanche_isolation.subnets.layout import model_problems
from avalanche_isolation.subnets.objectives import Objective, as_objective
from avalanche_isolation.subnets.store.copies import export_subnetwork
from avalanche_isolation.subnets.store.usage import (
    Released,
    Usage,
    measure,
    released,
    task_bytes,
)

Tree = state.Tree
_NO_LABELS: Any = ...


class IsolatedModel(MultiTaskModule):
    """Wraps a network, and gives each training experience a subnetwork of it.

    The task in training runs on ``module`` itself, through
    ``torch.func.functional_call``, so no layer is replaced. A finished subnetwork runs
    on its own copy of ``module`` in evaluation mode, whatever the mode of this wrapper.
    Subnetworks have ids that count from 0 and are never reused. A model can have had at
    most 32,767.

    - The matrices of linear, convolutional, recurrent, attention and embedding layers
      are shared among the tasks. Every other parameter, such as a bare
      ``nn.Parameter``, and every buffer is private to each task.
    - The head is whatever decides the width of the output. It may be a linear layer, a
      cosine classifier or another module, and it includes an auxiliary classifier. In
      Avalanche's multi-head models, the first head serves every task. A language
      model's vocabulary head is no task's own.
    - BatchNorm's running statistics restart with each task and after pruning, and are
      measured again on 16 batches when the task ends.
    - Finished tasks see a plain attribute of ``module`` as it was before the first
      task. Keep any state that training changes in a buffer.
    - A task label that was never trained gets an untrained head, with a warning outside
      ``strategy.eval``.

    ``.to()``, ``deepcopy`` and ``state_dict`` work as for any module. Converting to a
    narrower floating-point type rounds the finished tasks too.

    :param module: Any network. Its inputs and outputs may be tensors, tuples or dicts.
    :param head: The path of its output layer, such as ``"fc"``, or a list of paths. By
        default it is found by running a batch.
    :param router: Fit a router, so that samples need no task label. ``True`` takes the
        built-in one, and a :class:`~avalanche_isolation.routing.Router` is your own.
    :param objective: ``"classification"``, ``"multilabel"``, ``"regression"``,
        ``"segmentation"``, ``"generation"``, ``"tagging"``, or an
        :class:`~avalanche_isolation.subnets.Objective`.
    :raises IsolationError: With every reason why ``module`` cannot be isolated.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        head: HeadPaths = None,
        router: bool | Router = True,
        objective: str | Objective = "classification",
    ):
        super().__init__()
        if isinstance(module, IsolatedModel):
            raise refusal("model", "it is isolated already", "use it as it is")
        raise_any(model_problems(module, head))
        raise_any(as_objective(objective).network_problems(module))
        if isinstance(router, str | nn.Module):
            remedy = "give True, False or a Router, such as ClassStatistics(features)"
            raise refusal("router", f"a {type(router).__name__} is no router", remedy)
        self.module = module
        chosen = router if isinstance(router, Router) else ClassStatistics()
        # For the isolation plugin alone. It is no part of the public interface.
        self.engine = Engine(
            module,
            head,
            chosen if router else None,
            as_objective(objective),
            hold_still(module),
        )
        # Threads for which Avalanche has announced training, or labelled evaluation.
        self._will_train: int | None = None
        self._nested: int | None = None
        self._will_label: int | None = None

    @property
    def _auto_adapt(self) -> bool:
        # Avalanche asks this only of a module inside another, just before it adapts it.
        self._nested = threading.get_ident()
        return True

    @_auto_adapt.setter
    def _auto_adapt(self, value: bool) -> None:
        """Adapting changes nothing here, so it is always on."""

    def adaptation(self, experience: CLExperience) -> None:
        """Avalanche's hook for growing a model. Here the isolation plugin does that."""
        thread = threading.get_ident()
        labelled = hasattr(experience, "task_labels") and self._nested == thread
        self._will_train = thread if self.training else None
        self._will_label, self._nested = thread if labelled else None, None

    def started(self) -> None:
        """Called by the isolation plugin, which takes charge of the experience."""
        self._will_train = self._will_label = None

    def _lost_labels(self) -> IsolationError:
        return refusal(
            "model",
            "it is inside another module, so Avalanche gives it no task labels",
            "give the strategy the IsolatedModel itself; to route on purpose, call "
            "model(x) or evaluate a stream without task labels",
        )

    def forward(self, x: Inputs, task_labels: Any = _NO_LABELS) -> Any:
        """Run each sample through its subnetwork, and return the outputs as one tensor.

        If a sample's task label belongs to one subnetwork, that one answers. If the
        label is missing, or several subnetworks share it, the router chooses. It may
        also add its own scores of the classes, and the output is then log probabilities
        over all the classes of one label.

        Logits are indexed by class id, and a class that a subnetwork lacks gets
        -10,000. In a batch that mixes tasks, narrower outputs are padded with -10,000,
        or with NaN under regression.

        :param x: A tensor, or a tuple or dict of tensors.
        :param task_labels: One label, or a tensor with one for each sample. ``None``
            gives Avalanche's dictionary of the outputs for every label.
        """
        engine, thread = self.engine, threading.get_ident()
        if self._will_train == thread and self.training:
            remedy = "add one, such as GRAPAPlugin(), to the strategy's plugins"
            raise refusal("model", "no isolation plugin started this task", remedy)
        if self._will_label == thread:
            self._will_label = None
            matters = len(engine.store.labels) > 1 and len(engine.finished.among()) > 1
            if matters and task_labels is _NO_LABELS:
                raise self._lost_labels()
        if task_labels is None:
            return self.forward_all_tasks(x)
        labels = None if task_labels is _NO_LABELS else task_labels
        return engine.finished.joined(engine.answers(x, labels, training=self.training))

    def forward_single_task(self, x: Inputs, task_label: int) -> Tensor:
        """The same as ``model(x, task_label)``."""
        return self.forward(x, task_label)

    def forward_all_tasks(self, x: Inputs) -> dict[int, Tensor]:
        """The same as ``model(x, None)``."""
        active, store = self.engine.active, self.predictor.store
        labels = {*store.labels, *([] if active is None else [active.label])}
        return {label: self.forward(x, label) for label in sorted(labels)}

    def generate(
        self, x: Any, task: Any = None, *, base_if_unknown: bool = False, **options: Any
    ) -> Any:
        """Answer prompts, each with the subnetwork that the router chooses for it.

        Decoding is greedy unless you ask otherwise. A batch may mix tasks and be padded
        on either side, and an answer does not depend on the other prompts.

        :param x: A text or a list of texts, for answers as texts. Or a batch of token
            ids, for token ids as the network's own ``generate`` returns them.
        :param task: A subnetwork id, or one for each prompt, in place of the router.
        :param base_if_unknown: The untouched base answers a prompt whose
            :meth:`familiarity` is below 0, as about 3% of a task's own prompts are.
        :param options: Those of the network's ``generate``. ``max_new_tokens`` is the
            benchmark's ``max_answer_length`` by default.
        """
        return answering.generate(self.predictor, x, task, base_if_unknown, **options)

    def tag(self, sentences: Any, task: Any = None) -> list[list[str | None]]:
        """The name of each word's tag, or ``None`` for a word that was cut off.

        :param sentences: Each is a list of words, or a text that is split at spaces.
        :param task: A subnetwork id, or one for each sentence, in place of the router.
        """
        return answering.tag(self.predictor, sentences, task)

    @property
    def subnetworks(self) -> dict[int, int]:
        """The task label of each finished subnetwork, by id."""
        return {i: s.label for i, s in self.engine.store.subnetworks.items()}

    @property
    def open_subnetwork(self) -> int | None:
        """The id that the task will have which an online stream has left open."""
        return self.engine.preview and self.engine.store.next_id

    @property
    def class_names(self) -> dict[int, dict[int, str]]:
        """The class names of each subnetwork whose benchmark gave them."""
        subnetworks = self.engine.store.subnetworks.items()
        return {i: dict(s.class_names) for i, s in subnetworks if s.class_names}

    @property
    def preprocessing(self) -> dict[str, Any]:
        """How the benchmark prepared the inputs. Give it to ``benchmarks.prepare``."""
        return dict(self.engine.store.preprocessing or {})

    @property
    def objective(self) -> Objective:
        """The model's :class:`~avalanche_isolation.subnets.Objective`."""
        return self.engine.finished.objective

    @property
    def predictor(self) -> Predictor:
        """The tasks that answer now, for this package's own use. It never changes.

        :meta private:
        """
        return self.engine.predictor

    @property
    def routes(self) -> bool:
        """Whether the model has a router, and so can answer without task labels."""
        return self.engine.finished.routes

    def route(self, x: Inputs) -> Tensor:
        """The id of the subnetwork that the router ranks first for each sample."""
        among, samples = _among(predictor := self.predictor), batches.main_input(x)
        ids = torch.tensor(among, device=samples.device)
        if len(among) == 1 or not len(samples):
            return ids[:1].repeat(len(samples))
        return ids[predictor.scores(x, among).argmax(1)]

    def route_scores(self, x: Inputs) -> Tensor:
        """The router's log scores: a row for each sample, a column for each subnetwork.

        They are defined up to a constant. The column of a forgotten subnetwork holds
        minus infinity.
        """
        among = _among(predictor := self.predictor)
        scores = predictor.scores(x, among)
        by_id = scores.new_full((len(scores), predictor.store.next_id), -math.inf)
        by_id[:, among] = scores
        return by_id

    def familiarity(self, x: Inputs) -> Tensor:
        """A number for each sample, which is lower where it is unlike every task.

        A typical sample of a task has 1. Call a sample unknown below 0: that threshold
        is set for each task so that about 3% of its held-out samples fall below it.
        """
        among = _among(predictor := self.predictor)
        return predictor.familiarity(x, among).amax(1)

    def usage(self) -> Usage:
        """What each task owns, reuses and holds privately, and the size in bytes."""
        return measure(self.engine.store)

    def task_bytes(self) -> list[int]:
        """The bytes that each subnetwork adds: its weights, masks, head and route."""
        return task_bytes(self.engine.store)

    def ownership(self) -> dict[str, Tensor]:
        """The id of each shared weight's owner, by layer.

        It is -1 where a weight is free, and -2 in a base that no task changes.
        """
        return {n: o.clone() for n, o in self.engine.store.ledger.owners.items()}

    def keep_ratios(self) -> dict[str, float]:
        """The share of each layer's weights that the task in training uses.

        Between tasks, it is that of the last finished task.
        """
        if self.engine.active is not None:
            return self.engine.active.keep_ratios()
        return self.engine.store.keep_ratios(_among(self.engine.finished)[-1])

    def export(self, task: int | None = None) -> nn.Module:
        """Return a plain module that needs neither this package nor Avalanche.

        The module passes ``torch.export``; give ``strict=False`` where that is not the
        default. A task's head silences the classes that the task lacks through its
        bias, or through a forward hook where a bias cannot. The module that routes runs
        every task on the whole batch, so that no shape depends on the data, and pads
        the outputs to the widest head. A task that an online stream has left open is
        exported as it stands.

        :param task: A subnetwork id, for a copy of the user's own class that holds
            it alone. Without one, a :class:`torch.fx.GraphModule` that routes, and
            is called as ``model(x)`` is.
        """
        predictor = self.predictor
        store, calling = predictor.store, predictor.store.layout.calling
        if task is None:
            if self.engine.unfinished and predictor is self.engine.finished:
                remedy = (
                    "name a finished task; or export after train returns, on its thread"
                )
                raise refusal(
                    "export", "a task is in training, and would be lacking", remedy
                )
            among = _among(predictor)
            if len(among) > 1 and not self.routes:
                remedy = f"name one of {among}, or train with router=True"
                raise refusal("export", "the model has no router", remedy)
            if self.objective.generates:
                reason = "one graph cannot route and generate"
                raise refusal("export", reason, f"name one of the tasks {among}")
            plain = not (calling.inputs or calling.arguments) and calling.output is None
            if predictor.reads(among) or not plain:
                return RoutedGraph(predictor, among).traced()
            task = among[0]
        task = operator.index(task)
        return relabel(export_subnetwork(store, task), store.get(task).label)

    def save_pretrained(
        self, folder: str | os.PathLike[str], task: int, *, adapter: bool = False
    ) -> None:
        """Write one task of a transformers model, with its tokenizer, to a new folder.

        :param task: A subnetwork id.
        :param adapter: Write only the task's change, as an adapter of PEFT: a LoRA, or
            for Graft the sparse format SHiRA. PEFT does not read the decoding settings
            beside an adapter, so pass ``GenerationConfig.from_pretrained(folder)`` to
            ``generate``. A tagger's adapter holds its head, so load the base with as
            many labels as the adapter's ``labels.json`` lists.
        """
        rules = self.preprocessing
        tokenizer = stored_tokenizer(rules) if "tokenizer" in rules else None
        store, task = self.predictor.store, operator.index(task)
        export_task(store, task, user_path(folder), tokenizer, adapter)

    def forget(self, task: int, *, dry_run: bool = False) -> Released:
        """Remove a subnetwork, and free the weights that no other one uses.

        Freed weights are drawn again at their layer's initial scale. Weights that later
        tasks reuse stay until the last of those tasks is forgotten.

        This is no privacy guarantee. Later tasks were shaped by the forgotten one, and
        a strategy's records and policies still hold what they learned from it.

        :param task: A subnetwork id.
        :param dry_run: Only report what would happen.
        """
        engine, task = self.engine, operator.index(task)
        if engine.unfinished and not dry_run:
            remedy = "forget between calls of train; on an online stream, after finish"
            raise refusal("forget", "an experience is in training", remedy)
        before = engine.store
        after = before.without(task)
        if not dry_run:
            engine.commit(after)
            engine.roll_back()
        return released(before, after, task)

    def save(self, path: str | os.PathLike[str], *, free_weights: bool = True) -> None:
        """Write the finished tasks to one safetensors file, atomically.

        :param free_weights: ``False`` leaves out the weights that no task owns, for a
            smaller file that gives the same answers. Loading draws them at random.
        """
        if self.engine.unfinished:
            warnings.warn(
                "The experience in training is not finished, so the file lacks it. "
                "Save after train returns, or on an online stream after finish.",
                stacklevel=2,
            )
        state.save(path, self.engine.finished, self.module, free_weights)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        module: nn.Module,
        *,
        router: Router | None = None,
        objective: Objective | None = None,
    ) -> IsolatedModel:
        """Open a file that :meth:`save` or ``strategy.save`` wrote, in eval mode.

        A file still opens after transformers has renamed a model's parameters. If a
        release has split or joined a tensor, as in DINOv2-giant, the error names the
        release to install.

        :param module: A fresh network of the same architecture; its head may have
            any width. The tasks take its device and floating-point type.
        :param router: Your own router, if the tasks were trained with one.
        :param objective: Your own objective, likewise.
        :raises IsolationError: If the file is damaged, newer or of another
            architecture. ``module`` is then untouched.
        """
        given, place = objective and as_objective(objective), os.fspath(path)
        module, _, loaded = _load(files.read(path), module, router, given, place)
        model = cls(module)
        model.engine.adopt(loaded)
        return model.eval()

    def _load(self, tree: Tree, place: str) -> tuple[nn.Module, Tree, Predictor]:
        """Read the tasks of a file for this model, without changing it."""
        built_in = tree.get("objective", {}).get("options") is not None
        objective = None if built_in else self.objective
        return _load(tree, self.module, self.engine.finished.router, objective, place)

    def _adopt(self, module: nn.Module, loaded: Predictor) -> None:
        self.module = self.engine.module = module
        self.engine.adopt(loaded)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.engine.convert(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: Any, prefix: str, keep_vars: bool
    ) -> None:
        destination.update(state_dict.entries(self.engine, prefix))

    def _load_from_state_dict(self, given: Any, prefix: str, *args: Any) -> None:
        def restore(tree: Tree, place: str) -> None:
            module, _, loaded = self._load(tree, place)
            self._adopt(module, loaded)

        state_dict.load_entries(self.engine, given, prefix, restore)
        super()._load_from_state_dict(given, prefix, *args)


def _among(predictor: Predictor) -> list[int]:
    if not (among := predictor.among()):
        raise refusal("model", "it holds no task", "train an experience first")
    return among


def _load(
    tree: Tree,
    module: nn.Module,
    router: Router | None,
    objective: Objective | None,
    place: str,
) -> tuple[nn.Module, Tree, Predictor]:
    """The network that a file is for, the tree in its names, and the tasks."""
    if "model" in tree:
        stored = [*tree["model"]["ledger"], *tree["model"]["initial"]]
        module = network_for(module, stored)
    tree = state.for_network(tree, module)
    loaded = state.load_model(tree, module, router, objective, place)
    hold_still(loaded.store.skeleton)
    return module, tree, loaded
