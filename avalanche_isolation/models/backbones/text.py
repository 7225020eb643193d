"""How a model's own library reads a text, as fields of a ``Backbone``.

An embedding model says so in the files of sentence-transformers. Where there are none,
we choose as that library does.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from avalanche_isolation._errors import refusal
from avalanche_isolation.models.backbones.files import Files
from avalanche_isolation.models.backbones.libraries import SAVING, library
from avalanche_isolation.models.backbones.pooling import LAYERS, POOLINGS

_USUAL_LIMIT = 512  # For a model that states none.
_NO_LIMIT = 10**7  # A tokenizer without one states 10**30.
# E5 was trained with this before every text, which only its model card says.
_E5 = re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?$", re.I)
_E5_PROMPT = "query: "
# These mix neighbouring positions without regard to the attention mask.
_READS_PADDING = (
    *("big_bird", "canine", "convbert", "fnet", "funnel", "mobilebert", "mra"),
    *("nystromformer", "reformer", "yoso"),
)
_READ_PLAINLY = "give another model, or a copy without modules.json to pool its tokens"


def load_tokenizer(
    name: str, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """Load the tokenizer of a published model or a folder, which needs no weights."""
    library("transformers", name)
    if os.path.isdir(name):
        return tokenizer_of(Files(name, Path(name), True, trust_remote_code))
    return tokenizer_of(Files.cached(name, revision, trust_remote_code))


_cached_tokenizer = lru_cache(maxsize=8)(load_tokenizer)


def stored_tokenizer(preprocessing: Mapping[str, Any], trust: bool = False) -> Any:
    """Load the tokenizer that a benchmark used, by its name."""
    name = preprocessing["tokenizer"]
    if not preprocessing.get("by_name", True):
        reason = f"the benchmark used {name}, and no code is stored"
        raise refusal("tokenizer", reason, "pass it as tokenizer=")
    own = name == preprocessing.get("backbone") and not os.path.isdir(name)
    return _cached_tokenizer(name, preprocessing["revision"] if own else None, trust)


def tokenizer_of(files: Files) -> Any:
    """Load a tokenizer. One without a padding token pads with its end-of-text token."""
    with files.loading():
        tokenizer = files.load(library("transformers", files.name).AutoTokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # Made up, with no files.
        raise refusal(files.name, "it has no tokenizer", SAVING)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.name_or_path = files.name
    return tokenizer


def describe_text(files: Files, config: Any) -> dict[str, Any]:
    """Read a text model's pooling, later layers, prompt, length and padding."""
    settings = files.json("sentence_bert_config.json")
    general = files.json("config_sentence_transformers.json")
    limit = _token_limit(files, config)
    length = settings.get("max_seq_length") or limit
    prompt = general.get("prompts", {}).get(general.get("default_prompt_name"))
    if not prompt and _E5.match(Path(files.name).name):
        prompt = _E5_PROMPT
    found = {
        "max_length": length,
        "token_limit": max(length, limit),
        "prompt": prompt or "",
        "lowercase": bool(settings.get("do_lower_case")),
        "embedding_width": general.get("truncate_dim"),
        "fixed_length": config.model_type in _READS_PADDING,
    }
    if found["fixed_length"]:
        found["token_limit"] = length
    found |= _modules(files, found["prompt"]) or _default_pooling(config)
    # Padding on the left would shift a text's positions by what else is in its batch.
    # Only a classifier that reads the very last position, as XLNet's, needs it there.
    at_end = not found["pooling"] and getattr(config, "summary_type", "") == "last"
    return found | {"padding_side": "left" if at_end else "right"}


def _token_limit(files: Files, config: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions % 64 == 2:  # Such as RoBERTa's 514, of which the first two are unused.
        positions -= 2
    stated = files.json("tokenizer_config.json").get("model_max_length") or 0
    limits = [int(limit) for limit in (positions, stated) if 0 < limit < _NO_LIMIT]
    return min(limits, default=_USUAL_LIMIT)


def _default_pooling(config: Any) -> dict[str, Any]:
    saved_as = (config.architectures or [""])[0]
    code = getattr(config, "auto_map", None) or {}
    only_classifies = "AutoModelForSequenceClassification" in code and (
        "AutoModel" not in code
    )
    if saved_as.endswith("ForSequenceClassification") or only_classifies:
        return {"pooling": ()}
    causal = saved_as.endswith("ForCausalLM") and getattr(config, "is_causal", True)
    return {"pooling": ("lasttoken" if causal else "mean",)}


def _modules(files: Files, prompt: str) -> dict[str, Any]:
    """What ``modules.json`` puts after the encoder, if that is an embedding."""
    modules = [
        (module["type"].rpartition(".")[2], module["path"])
        for module in list(files.json("modules.json"))[1:]
    ]
    if "Pooling" not in dict(modules):
        return {}
    (first, pooling_path), *layers = modules
    for kind, path in modules:
        if kind not in (*LAYERS, "Dropout", "Pooling") or first != "Pooling":
            reason = f"its module {kind} is not supported"
            raise refusal(files.name, reason, _READ_PLAINLY)
        if not re.fullmatch(r"[1-9]_\w+", path):
            reason = f"its module {path!r} is not in a folder such as 1_Pooling"
            raise refusal(files.name, reason, _READ_PLAINLY)
    settings = files.json(f"{pooling_path}/config.json")
    if not settings:
        reason = f"it lacks {pooling_path}/config.json, which modules.json lists"
        raise refusal(files.name, reason, "give the model with all its folders")
    modes = settings.get("pooling_mode") or [
        mode for mode, flag in POOLINGS.items() if settings.get(f"pooling_mode_{flag}")
    ]
    modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
    if unknown := set(modes) - POOLINGS.keys():
        reason = f"its pooling {unknown.pop()!r} is not supported"
        raise refusal(files.name, reason, _READ_PLAINLY)
    skipped = 0
    if prompt and not settings.get("include_prompt", True):
        tokenizer = tokenizer_of(files)
        ids = tokenizer(prompt)["input_ids"]
        skipped = len(ids) - (ids[-1] in tokenizer.all_special_ids)
    return {
        "pooling": modes,
        "unpooled_tokens": skipped,
        "layers": tuple(layer for layer in layers if layer[0] != "Dropout"),
    }
