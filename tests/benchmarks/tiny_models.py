"""Tiny random models, saved to a folder as their libraries publish them."""

import pytest
import torch

WORDS = ["[UNK]", "[PAD]", "[END]", "ant", "bee", "cat", "and"]
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.25, 0.125]
_SMALL = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


def timm_model(folder, architecture="vit_tiny_patch16_224", seed=1, **data):
    timm = pytest.importorskip("timm")
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 6, "depth": 1}
    data = {"input_size": (3, 16, 16), "mean": MEAN, "std": STD, **data}
    torch.manual_seed(seed)
    model = timm.create_model(
        architecture, num_classes=7, pretrained_cfg_overlay=data, **arguments
    )
    timm.models._hub.save_for_hf(
        model, folder, model_args=arguments, safe_serialization=True
    )
    return folder


def vit(folder, processor="ViTImageProcessor", **rule):
    library = pytest.importorskip("transformers")
    config = library.ViTConfig(
        image_size=16, patch_size=4, intermediate_size=8, **_SMALL
    )
    library.ViTModel(config, add_pooling_layer=False).save_pretrained(folder)
    rule = {"size": {"height": 16, "width": 16}, **rule}
    own = getattr(library, processor)(image_mean=MEAN, image_std=STD, **rule)
    own.save_pretrained(folder)
    return folder


def bert(folder, seed=1):
    library = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = library.BertConfig(
        vocab_size=len(WORDS), intermediate_size=8, pad_token_id=1, **_SMALL
    )
    library.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
    _tokenizer(library, pad_token="[PAD]").save_pretrained(folder)
    return folder


def gpt2(folder):
    library = pytest.importorskip("transformers")
    marks = {"bos_token_id": 2, "eos_token_id": 2}
    config = library.GPT2Config(vocab_size=len(WORDS), **marks, **_SMALL)
    library.GPT2Model(config).save_pretrained(folder)
    _tokenizer(library, eos_token="[END]").save_pretrained(folder)
    return folder


def _tokenizer(library, **marks):
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return library.PreTrainedTokenizerFast(tokenizer_object=inner, **marks)


def table(path, words=("ant", "bee", "cat")):
    """A text is its label, and then up to nine other words."""
    rows = [f"{word}{' and' * count},{word}" for word in words for count in range(10)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["text,label", *rows]))
    return path
