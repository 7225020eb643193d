"""Writing one task as an ordinary model of transformers, or as an adapter of PEFT.

Neither needs this package, and PEFT need not be installed to write an adapter.
"""

from __future__ import annotations

import copy
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

from avalanche_isolation._errors import refusal
from avalanche_isolation._files import replace_file, staging_folder
from avalanche_isolation.models.backbones import quietly
from avalanche_isolation.models.sequences.formats import decoding_options
from avalanche_isolation.subnets import LowRank, Mask, prompts
from avalanche_isolation.subnets.layout import is_transposed, layer_of
from avalanche_isolation.subnets.store.copies import (
    build_copy,
    export_subnetwork,
)
from avalanche_isolation.subnets.store.tasks import TaskStore

#: An adapter's settings, and its tensors.
_Adapter = tuple[dict[str, Any], dict[str, Tensor]]
_AS_A_MODEL = "export it as a whole model"


def export_task(
    store: TaskStore, index: int, folder: Path, tokenizer: Any, adapter: bool
) -> None:
    """Write a subnetwork and any ``tokenizer`` into a new folder, all or nothing."""
    import transformers

    if not isinstance(store.skeleton, transformers.PreTrainedModel):
        reason = f"a {type(store.skeleton).__name__} is no model of transformers"
        raise refusal("export", reason, "use model.export(task), and torch.save")
    store.get(index)
    if folder.exists() and not (folder.is_dir() and not os.listdir(folder)):
        raise refusal(str(folder), "it exists already", "give a new folder")
    with staging_folder(folder.parent) as staging, quietly(transformers):
        (written := staging / "model").mkdir()
        if adapter:
            model = build_copy(store, index, store.ledger.values)
            _describe(model, store, index)
            _write_adapter(model, store, index, written)
        else:
            model = export_subnetwork(store, index)
            _describe(model, store, index)
            model.save_pretrained(written)  # type: ignore[operator]
        if tokenizer is not None:
            tokenizer = copy.deepcopy(tokenizer)
            left = (store.preprocessing or {}).get("causal", False)
            side = "left" if left else "right"
            tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
            tokenizer.save_pretrained(written)
        replace_file(written, folder)


def _describe(model: Any, store: TaskStore, index: int) -> None:
    """Give a copy the task's settings, in place of those of the base's old tasks."""
    vars(model.config).pop("task_specific_params", None)
    own = store.get(index)
    if prompts.can_generate(model):
        options = decoding_options(model, store.preprocessing)
        old = model.generation_config
        tokens = {k: v for k, v in vars(old).items() if k.endswith("token_id")}
        options["pad_token_id"] = prompts.padding_token(model, options)
        model.generation_config = type(old)(**tokens | prompts.GREEDY | options)
    else:
        names, width = own.class_names or {}, store.layout.head.width_for(own.classes)
        model.config.id2label = {i: names.get(i, f"unused {i}") for i in range(width)}
        model.config.label2id = {v: k for k, v in model.config.id2label.items()}


def _write_adapter(model: Any, store: TaskStore, index: int, folder: Path) -> None:
    own, head = store.get(index), store.layout.head
    kinds = {tuple(change.kind for change in chain) for chain in own.changes.values()}
    plain = store.sharing.independent and all(map(head.holds, own.private))
    if not plain or own.masks or kinds not in ({(LowRank,)}, {(Mask,)}):
        reason = "it is not just low-rank products or just a mask on a frozen base"
        raise refusal(f"subnetwork {index}", reason, _AS_A_MODEL)
    changes = {
        name: chain[0].unpack(store.ledger.values[name])
        for name, chain in own.changes.items()
    }
    settings, tensors = (_lora if kinds == {(LowRank,)} else _shira)(model, changes)
    tensors |= {n: t for n, t in model.named_parameters() if head.holds(n)}
    settings |= {
        "base_model_name_or_path": model.config.name_or_path or None,
        "target_modules": [name.removesuffix(".weight") for name in changes],
        "modules_to_save": list(head.paths) or None,
        "task_type": _task_type(model),
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    save_file(
        {
            f"base_model.model.{n}": t.detach().cpu().contiguous()
            for n, t in tensors.items()
        },
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )
    if prompts.can_generate(model):
        model.generation_config.save_pretrained(folder)
    else:  # Under its usual name, transformers would take the folder for a model.
        (folder / "labels.json").write_text(json.dumps(model.config.id2label, indent=2))


def _task_type(model: Any) -> str | None:
    if prompts.can_generate(model):
        return "CAUSAL_LM" if prompts.is_causal(model) else "SEQ_2_SEQ_LM"
    return "TOKEN_CLS" if type(model).__name__.endswith("TokenClassification") else None


def _lora(model: nn.Module, changes: dict[str, Any]) -> _Adapter:
    """The factors hold their scale already, so ``lora_alpha`` is the rank."""
    tensors, transposed = dict[str, Tensor](), False
    for name, change in changes.items():
        kind, path = type(layer_of(model, name)), name.removesuffix(".weight")
        first, second = change.down, change.up
        if is_transposed(kind):
            first, second, transposed = second.T, first.T, True
        elif not issubclass(kind, nn.Linear):
            reason = f"an adapter cannot change this {kind.__name__}"
            raise refusal(path, reason, f"{_AS_A_MODEL}, or train with target_modules")
        tensors |= {f"{path}.lora_A.weight": first, f"{path}.lora_B.weight": second}
    ranks = dict.fromkeys(("r", "lora_alpha"), len(first))
    return {"peft_type": "LORA", **ranks, "fan_in_fan_out": transposed}, tensors


def _shira(model: nn.Module, changes: dict[str, Any]) -> _Adapter:
    """A sparse adapter that adds to each hidden weight its negative.

    It has ``r`` entries for each row and column of a layer. Those left over add 0.
    """
    hidden = {name: change.bits == 0 for name, change in changes.items()}
    rank = max(math.ceil(int(m.sum()) / sum(m.shape)) for m in hidden.values())
    tensors = {}
    for name, mask in hidden.items():
        layer, path = layer_of(model, name), name.removesuffix(".weight")
        count = rank * sum(mask.shape)
        if not isinstance(layer, nn.Linear) or count > mask.numel():
            reason = f"PEFT's SHiRA cannot hold this mask of a {type(layer).__name__}"
            raise refusal(path, reason, _AS_A_MODEL)
        padding = 0, count - int(mask.sum())
        tensors[f"{path}.shira_indices"] = F.pad(mask.nonzero().T, padding).to(
            torch.int
        )
        tensors[f"{path}.shira_weight"] = F.pad(-layer.weight[mask].float(), padding)
    return {"peft_type": "SHIRA", "r": rank}, tensors
