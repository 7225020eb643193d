"""A language model learns two tasks, and answers without being told which.

    python examples/generation.py
    python examples/generation.py google-t5/t5-small

Without a model's name it runs offline, on a tiny T5 with random weights.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

from avalanche_isolation.benchmarks import heterogeneous_benchmark, texts_of
from avalanche_isolation.evaluation.answers import answer_scores
from avalanche_isolation.training import LinearDecayPlugin, LoRA

TASKS = {
    "desk": {"refund": "ask billing", "crash": "ask support", "parcel": "ask shipping"},
    "sounds": {"dog": "it barks", "cat": "it purrs", "bee": "it hums"},
}
OPENINGS = {"desk": "help please urgent my our", "sounds": "hear that small old wild"}

for task, answers in TASKS.items():
    rows = ["input,output"]
    for words in itertools.permutations(OPENINGS[task].split(), 3):
        rows += [f"{' '.join(words)} {last},{said}" for last, said in answers.items()]
    Path(f"{task}.csv").write_text("\n".join(rows), encoding="utf-8")

torch.manual_seed(0)
name = sys.argv[1] if sys.argv[1:] else "tiny-t5"
if not sys.argv[1:]:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    marks = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=[*marks.values()])
    words.train([f"{task}.csv" for task in TASKS], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **marks)
    tokenizer.save_pretrained(name)
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=len(tokenizer), decoder_start_token_id=0, dropout_rate=0.0, **sizes
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(name)

net = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
sources = [f"{task}.csv" for task in TASKS]
benchmark = heterogeneous_benchmark(sources, backbone=name, objective="generation")
strategy = LoRA(
    model=net,
    optimizer=torch.optim.AdamW(net.parameters(), lr=5e-3),
    objective="generation",
    alpha=16,
    train_epochs=6,
    train_mb_size=16,
    plugins=[LinearDecayPlugin()],
    evaluator=None,
)
strategy.train(benchmark.train_stream)

model = strategy.model
for task, experience in zip(TASKS, benchmark.test_stream, strict=True):
    prompts, accepted = texts_of(experience)
    scores = answer_scores(model.generate(prompts), accepted)
    print(f"{task}: {scores.exact_match:.1%} exact, ROUGE-L {100 * scores.rouge_l:.1f}")
print(model.generate(["please help my parcel", "hear that old dog"]))

adapter = tempfile.mkdtemp(prefix="desk-adapter-", dir=".")
model.save_pretrained(adapter, task=0, adapter=True)
print(f"peft.PeftModel.from_pretrained(base, {adapter!r}) serves the first task")
