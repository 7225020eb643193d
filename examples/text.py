"""Two text tasks in one Hugging Face model, each as a low-rank change to it.

    python examples/text.py
    python examples/text.py sentence-transformers/all-MiniLM-L6-v2

Without a model's name it runs offline, on a tiny BERT with random weights.
"""

import itertools
import sys
from pathlib import Path

import torch
import transformers

from avalanche_isolation.benchmarks import heterogeneous_benchmark
from avalanche_isolation.training import LoRA

TASKS = {
    "topics": {"food": "soup bread rice", "travel": "train hotel flight"},
    "mood": {"glad": "great lovely fine", "cross": "awful late broken"},
}
FILLERS = "the my that our one this was is seems today again here"

for task, classes in TASKS.items():
    rows = ["text,label"]
    for label, words in classes.items():
        for parts in itertools.product(FILLERS.split(), words.split(), FILLERS.split()):
            rows.append(f"{' '.join(parts)},{label}")
    Path(f"{task}.csv").write_text("\n".join(rows), encoding="utf-8")

torch.manual_seed(0)
if sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
    net = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
else:
    known = " ".join(words for classes in TASKS.values() for words in classes.values())
    vocabulary = f"[PAD] [UNK] [CLS] [SEP] [MASK] {FILLERS} {known}".split()
    Path("vocab.txt").write_text("\n".join(vocabulary), encoding="utf-8")
    tokenizer = transformers.BertTokenizerFast("vocab.txt")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, **sizes
    )
    net = transformers.AutoModelForSequenceClassification.from_config(config)

benchmark = heterogeneous_benchmark([f"{t}.csv" for t in TASKS], tokenizer=tokenizer)
optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)
options = {"train_epochs": 4, "train_mb_size": 32, "evaluator": None}
strategy = LoRA(model=net, optimizer=optimizer, rank=4, **options)
strategy.train(benchmark.train_stream)

model = strategy.model
for name, experience in zip(TASKS, benchmark.test_stream, strict=True):
    x, y, _ = experience.dataset.collate_fn(list(experience.dataset))
    print(f"{name}: {model.objective.score(model(x), y):.1%} without task labels")
x = tokenizer(
    ["our hotel today", "that seems awful"], padding=True, return_tensors="pt"
)
for task, answer in zip(model.route(x), model(x).argmax(1), strict=True):
    print(model.class_names[int(task)][int(answer)])
