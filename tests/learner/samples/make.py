"""Write the samples of this release's format: ``python -m tests.learner.samples.make``.

A sample that is committed is never written again.
"""

import json
import tempfile
from pathlib import Path

from avalanche_isolation.learner.folder.manifest import VERSION
from tests.benchmarks import tiny_models
from tests.learner import helpers as h
from tests.learner.samples import pretrained


def inputs(folder):
    """Two images of each colour."""
    return h.photos(folder, list(h.COLOURS), 2, seed=9)


def main():
    (out := Path(__file__).with_name(f"v{VERSION}")).mkdir()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        warm = h.photos(root / "warm", ["red", "orange"])
        cold = h.photos(root / "cold", ["blue", "teal"])
        graft, shared = h.learner(out / "graft"), h.learner(out / "grapa-plus")
        graft.learn(warm, backbone=tiny_models.timm_model(root / "tiny-vit"))
        graft.learn(h.photos(root / "more", ["orange", "pink"], seed=1), task="warm")
        graft.learn(cold, task="Cold colours")
        h.learn_by_hiding(out / "graft", h.digits(root / "digits"))
        shared.learn(warm, cold, backbone="cnn8", image_size=8, epochs=25)
        given = inputs(root / "inputs")
        answers = {
            folder.name: [p[1:4] for p in h.answers(folder, given)]
            for folder in sorted(out.iterdir())
        }
    pretrained.write(out)
    for lock in out.glob("*/.lock"):
        lock.unlink()
    (out / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
