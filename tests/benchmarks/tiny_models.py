"""Tiny random models, saved to a folder as their libraries publish them."""

import pytest
import torch

WORDS = ["[UNK]", "[PAD]", "[END]", "ant", "bee", "cat", "and"]
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.25, 0.125]
_SMALL = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
_USUAL = _SMALL | {"intermediate_size": 8, "max_position_embeddings": 66}
_SIZES = {
    "gpt2": _SMALL,
    "distilbert": {"dim": 8, "n_heads": 2, "n_layers": 1, "hidden_dim": 8},
    "llama": _USUAL | {"num_key_value_heads": 2},
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    | {"decoder_start_token_id": 1},
    "xlnet": {"d_model": 8, "d_inner": 8, "n_head": 2, "d_head": 4, "n_layer": 1},
    "bart": {"d_model": 8, "init_std": 0.5}
    | {f"{p}coder_{n}": 2 for p in ("en", "de") for n in ("layers", "attention_heads")}
    | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}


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


def text_model(folder, kind, loader="AutoModel", side="right", limit=24, **more):
    """Any architecture of transformers, with weights large enough to tell texts apart.

    Its tokenizer tells letter case apart, and closes each text with a token.
    """
    library = pytest.importorskip("transformers")
    from tokenizers import processors

    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "pad_token_id": 1, "eos_token_id": 2}
    sizes |= {"bos_token_id": 2, "initializer_range": 0.5, **_SIZES.get(kind, _USUAL)}
    config = library.AutoConfig.for_model(kind, **sizes | more)
    getattr(library, loader).from_config(config).save_pretrained(folder)
    marks = {"pad_token": "[PAD]", "eos_token": "[END]", "padding_side": side}
    tokenizer = _tokenizer(library, model_max_length=limit, **marks)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A [END]", special_tokens=[("[END]", 2)]
    )
    tokenizer.save_pretrained(folder)
    return folder


def sentence_model(folder, *layers, pooling="mean", include_prompt=True, **options):
    """A tiny BERT as sentence-transformers saves it, with more modules after it."""
    library = pytest.importorskip("sentence_transformers")
    kinds = pytest.importorskip("sentence_transformers.models")
    encoder = text_model(folder.with_name(f"{folder.name}-encoder"), "bert")
    first = kinds.Transformer(str(encoder))
    second = kinds.Pooling(8, pooling, include_prompt=include_prompt)
    modules = [first, second, *layers]
    library.SentenceTransformer(modules=modules, device="cpu", **options).save(
        str(folder), create_model_card=False
    )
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
