"""Write a folder that generates: ``python -m tests.learner.samples.generating``."""

import tempfile
from pathlib import Path

from avalanche_isolation.learner.folder.manifest import VERSION
from tests.sequences import tiny
from tests.sequences.test_learner import learn

if __name__ == "__main__":
    (out := Path(__file__).with_name(f"v{VERSION}-generating")).mkdir()
    with tempfile.TemporaryDirectory() as name:
        tiny.save_tasks(Path(name))
        base = tiny.save_model(Path(name) / "llama", "llama")
        for task in tiny.TASKS:
            assert learn(out, base, task, "--epochs", 12).status == 0
    (out / ".lock").unlink()
