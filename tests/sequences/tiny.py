"""Tiny random language models and taggers, and tasks that they learn in a second."""

import itertools
import json
import random
import warnings

import pytest
import torch

from avalanche_isolation import Graft, GRAPAPlus
from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.training import LinearDecayPlugin, LoRA

library = pytest.importorskip("transformers", "5")

#: For each task, the answer to a prompt's last word, and the words before that one.
TASKS = {
    "animals": {"ant": "small", "bee": "small and busy", "cat": "large"},
    "colours": {"red": "warm", "blue": "cold and far", "pink": "warm"},
}
FILLERS = {"animals": ("fur", "paw", "wing"), "colours": ("hue", "ink", "dye")}
STRANGERS = ["one two two one", "two one", "one one two"]
SPECIAL = ["[UNK]", "[PAD]", "[END]", "[USER]", "[BOT]", "[STOP]"]
WORDS = [*SPECIAL, *TASKS["animals"], *TASKS["colours"], "one", "two", "##s"]
WORDS += [*FILLERS["animals"], *FILLERS["colours"]]
WORDS += ["small", "and", "busy", "large", "warm", "cold", "far"]
CHAT = (
    "{% for m in messages %}{{ '[USER] ' if m.role == 'user' else '[BOT] ' }}"
    "{{ m.content }} [STOP] {% endfor %}{{ '[BOT] ' if add_generation_prompt }}"
)
_LAYERS = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
_USUAL = _LAYERS | {"intermediate_size": 64, "max_position_embeddings": 64}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
#: Llama has a chat template and a head of its own. The others' heads are tied.
KINDS = {
    "t5": ("AutoModelForSeq2SeqLM", _T5 | {"decoder_start_token_id": 1}),
    "llama": ("AutoModelForCausalLM", _USUAL | {"tie_word_embeddings": False}),
    "gpt2": ("AutoModelForCausalLM", _LAYERS | {"n_positions": 64}),
    "bert": ("AutoModelForTokenClassification", _USUAL),
}
_NO_DROPOUT = ("dropout_rate", "resid_pdrop", "embd_pdrop", "attn_pdrop")
METHODS = {
    "LoRA": (LoRA, {"rank": 8}),
    "Graft": (Graft, {"budget": 0.5, "train_epochs": 12}),
    "GRAPAPlus": (GRAPAPlus, {}),
}


def save_model(folder, kind):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    loader, sizes = KINDS[kind]
    marks = {"pad_token_id": 1, "eos_token_id": 2, "bos_token_id": 2}
    config = library.AutoConfig.for_model(
        kind, vocab_size=len(WORDS), initializer_range=0.2, **marks, **sizes
    )
    vars(config).update(dict.fromkeys(vars(config).keys() & _NO_DROPOUT, 0.0))
    torch.manual_seed(0)
    getattr(library, loader).from_config(config).save_pretrained(folder)
    inner = Tokenizer(models.WordPiece({w: i for i, w in enumerate(WORDS)}))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.add_special_tokens(SPECIAL)
    if kind in ("t5", "bert"):
        closing = [("[END]", 2)]
        inner.post_processor = processors.TemplateProcessing(
            "$A [END]", special_tokens=closing
        )
    tokenizer = library.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="[END]",
        unk_token="[UNK]",
        model_max_length=64,
        model_input_names=["input_ids", "attention_mask"],
        **({} if kind == "gpt2" else {"pad_token": "[PAD]"}),
    )
    tokenizer.chat_template = CHAT if kind == "llama" else None
    tokenizer.save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sentences(words, count=120):
    draw = random.Random(0)
    drawn = (draw.choices(list(words), k=draw.randint(1, 6)) for _ in range(10 * count))
    return list(dict.fromkeys(map(tuple, drawn)))[:count]


def save_tasks(folder):
    for name, answers in TASKS.items():
        pairs = zip(sentences(FILLERS[name]), itertools.cycle(answers))
        rows = [{"input": " ".join([*s, w]), "output": answers[w]} for s, w in pairs]
        write_rows(folder / f"{name}.jsonl", rows)


def network(folder, **options):
    loader, _ = KINDS[folder.name]
    return getattr(library, loader).from_pretrained(folder, **options)


def stream(folder, sources=None, **options):
    """The two tasks, which lie beside the models' folders."""
    sources = sources or [folder.with_name(f"{name}.jsonl") for name in TASKS]
    options = {"objective": "generation", "max_answer_length": 6} | options
    return heterogeneous_benchmark(sources, backbone=folder, **options)


def strategy(method, net, lr=0.02, **options):
    kind, own = METHODS.get(method, (method, {}))
    usual = {"objective": "generation", "train_epochs": 8, "train_mb_size": 16}
    usual |= {"plugins": [LinearDecayPlugin()]}
    optimizer = torch.optim.Adam(net.parameters(), lr=lr)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        return kind(
            model=net,
            optimizer=optimizer,
            **usual | {"evaluator": None} | own | options,
        )
