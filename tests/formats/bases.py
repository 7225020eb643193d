"""The tiny models under the stored samples, and data that a head alone cannot solve.

The models are kept in ``backbones/``, since another release of transformers would draw
other weights and might name them otherwise.
"""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

FOLDER = Path(__file__).with_name("backbones")
WORDS = ["ant", "bee", "cat", "dog", "elk", "fox", "gnu", "hen", "and", "the"]
_MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
# Weights this large make the answers depend on the input, and on every layer.
_SMALL = {
    "hidden_size": 12,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "initializer_range": 0.25,
}


def texts(classes, count, seed):
    """Pairs of a text and its class, which is its most frequent word, most times."""
    random = np.random.RandomState(seed)
    return [
        (" ".join(random.permutation([name] * 3 + [*random.choice(WORDS, 4)])), name)
        for _ in range(count)
        for name in classes
    ]


def table(path, classes, count=40, seed=0):
    rows = [("text", "label"), *texts(classes, count, seed)]
    path.write_text("".join(f"{text},{label}\n" for text, label in rows))
    return path


def picture(name, random, height=16, width=16):
    """Noise over a pattern of 4 by 4 colours that belongs to the class."""
    colours = np.random.RandomState(WORDS.index(name)).randint(90, 166, (4, 4, 3))
    pattern = colours.repeat(height // 4, 0).repeat(width // 4, 1)
    return Image.fromarray(random.normal(pattern, 40).clip(0, 255).astype("u1"))


def pictures(folder, classes, count=40, seed=0):
    random = np.random.RandomState(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            picture(name, random).save(folder / name / f"{index:02}.png")
    return folder


def _write_bert(library, folder, pooler):
    vocabulary = {word: index for index, word in enumerate([*_MARKS, *WORDS])}
    config = library.BertConfig(
        vocab_size=len(vocabulary),
        intermediate_size=12,
        max_position_embeddings=256,
        **_SMALL,
    )
    library.BertModel(config, add_pooling_layer=pooler).save_pretrained(folder)
    library.BertTokenizer(vocabulary, model_max_length=256).save_pretrained(folder)


def _write_sentence_files(folder):
    kind = "sentence_transformers.models."
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": kind + name}
            for index, (path, name) in enumerate(steps.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 256, "do_lower_case": False},
        "1_Pooling/config.json": {
            "word_embedding_dimension": _SMALL["hidden_size"],
            "pooling_mode_cls_token": False,
            "pooling_mode_mean_tokens": True,
        },
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content) + "\n")


def write():
    """Write a BERT without a pooler, a sentence encoder with one, and a DINOv2."""
    import transformers as library

    torch.manual_seed(0)
    _write_bert(library, FOLDER / "bert", pooler=False)
    _write_bert(library, FOLDER / "sentences", pooler=True)
    _write_sentence_files(FOLDER / "sentences")
    config = library.Dinov2Config(image_size=16, patch_size=4, mlp_ratio=1, **_SMALL)
    library.Dinov2Model(config).save_pretrained(FOLDER / "dinov2")
    sizes = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
    library.BitImageProcessor(**sizes).save_pretrained(FOLDER / "dinov2")
