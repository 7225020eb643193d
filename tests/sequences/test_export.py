"""An exported task generates the same text in transformers and PEFT alone."""

import pytest
import torch

from avalanche_isolation import IsolationError
from tests.sequences import tiny

pytestmark = pytest.mark.slow


def answers(model, folder, texts):
    """As a user of the libraries would ask."""
    tokenizer = tiny.library.AutoTokenizer.from_pretrained(folder)
    causal = not model.config.is_encoder_decoder
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        options = {"tokenize": False, "add_generation_prompt": True}
        texts = tokenizer.apply_chat_template(chats, **options)
    x = tokenizer(texts, padding=True, return_tensors="pt")
    settings = tiny.library.GenerationConfig.from_pretrained(folder)
    tokens = model.generate(**x, generation_config=settings)
    new = tokens[:, causal * x["input_ids"].shape[1] :]
    return tokenizer.batch_decode(new, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("method", "kind"), [("LoRA", "llama"), ("Graft", "gpt2"), ("GRAPAPlus", "t5")]
)
def test_a_task_is_an_ordinary_model(method, kind, trained, tmp_path):
    run, folder = trained(method, kind), tmp_path / kind
    run.model.save_pretrained(folder, 1)
    said = answers(tiny.network(folder), folder, run.prompts)
    assert said == run.model.generate(run.prompts, 1)
    with pytest.raises(IsolationError, match="exists already"):
        run.model.save_pretrained(folder, 0)


@pytest.mark.parametrize(
    ("method", "kind"),
    [("LoRA", "llama"), ("LoRA", "gpt2"), ("LoRA", "t5"), ("Graft", "t5")],
)
def test_a_task_is_an_adapter_of_peft(method, kind, trained, folders, tmp_path):
    peft = pytest.importorskip("peft", "0.17")
    run, folder = trained(method, kind), tmp_path / "adapter"
    run.model.save_pretrained(folder, 1, adapter=True)
    model = peft.PeftModel.from_pretrained(tiny.network(folders[kind]), folder)
    assert answers(model, folder, run.prompts) == run.model.generate(run.prompts, 1)
    merged = model.merge_and_unload().state_dict()
    torch.testing.assert_close(merged, run.model.export(1).state_dict())


@pytest.mark.parametrize(("method", "kind"), [("Graft", "gpt2"), ("GRAPAPlus", "t5")])
def test_what_no_adapter_holds_is_refused(method, kind, trained, tmp_path):
    with pytest.raises(IsolationError, match="as a whole model"):
        trained(method, kind).model.save_pretrained(tmp_path / "a", 0, adapter=True)
    assert not list(tmp_path.iterdir())
