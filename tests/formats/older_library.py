"""Runs and a model folder that were written under the lowest release of transformers.

That release names the tensors of DINOv2 and ViT otherwise than the newest does. With it
installed, `python -m tests.formats.older_library FOLDER` writes them. The folder of a
released format version is never written again.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from avalanche_isolation import Learner, training
from tests import helpers as h
from tests.formats import bases

RUNS = [("Graft", "Dinov2"), ("LoRA", "ViT"), ("GRAPA", "ViT")]
OPTIONS = {"Graft": {"budget": 0.3}, "LoRA": {"rank": 2}, "GRAPA": {"router": False}}


def network(family):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "mlp_ratio": 1}
    config = getattr(transformers, f"{family}Config")(
        image_size=8,
        patch_size=4,
        num_attention_heads=2,
        num_hidden_layers=1,
        initializer_range=0.25,
        **sizes,
    )
    return getattr(transformers, f"{family}ForImageClassification")(config)


def strategy(method, family):
    return h.make(getattr(training, method), network(family), **OPTIONS[method])


@torch.no_grad()
def answers(model):
    x = torch.arange(3 * 192.0).view(3, *h.IMAGE).square().sin()
    return {f"task {label}": model.eval()(x, label).tolist() for label in (0, 1)}


def predictions(learner):
    random = np.random.RandomState(1)
    found = learner.predict([bases.picture(name, random) for name in bases.WORDS[:6]])
    return {"probabilities": [prediction.probability for prediction in found]}


# So Graft keeps its masks, though on a random base they gain little.
@mock.patch("avalanche_isolation.reuse.grafting._MARGIN", -9)
@mock.patch("avalanche_isolation.reuse.Grafting._share", lambda *_: 0.3)
def write(folder):
    expected = {}
    for method, family in RUNS:
        torch.manual_seed(0)
        run = strategy(method, family)
        run.train(h.toy().train_stream[:2])
        run.save(folder / f"{method}-{family}.safetensors")
        expected[f"{method}-{family}"] = answers(run.model)
    learner = Learner(folder / "folder", device="cpu")
    with tempfile.TemporaryDirectory() as data:
        photos = bases.pictures(Path(data, "animals"), bases.WORDS[:6])
        learner.learn(photos, backbone=str(bases.FOLDER / "dinov2"), epochs=3)
    expected["folder"] = predictions(learner)
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
