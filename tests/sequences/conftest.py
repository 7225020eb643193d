import functools
from types import SimpleNamespace

import pytest
import torch

from avalanche_isolation.benchmarks import texts_of


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    from tests.sequences import tiny

    root = tmp_path_factory.mktemp("language")
    tiny.save_tasks(root)
    return {kind: tiny.save_model(root / kind, kind) for kind in tiny.KINDS}


@pytest.fixture(scope="session")
def trained(folders):
    """Gives a run on both tasks, with the answers from before the second."""
    from tests.sequences import tiny

    @functools.cache
    def run(method, kind):
        torch.manual_seed(0)
        benchmark = tiny.stream(folders[kind])
        strategy = tiny.strategy(method, tiny.network(folders[kind]))
        tests = [texts_of(experience) for experience in benchmark.test_stream]
        strategy.train(benchmark.train_stream[0])
        early = strategy.model.generate(tests[0][0] + tests[1][0])
        strategy.train(benchmark.train_stream[1])
        return SimpleNamespace(
            model=strategy.model.eval(),
            strategy=strategy,
            benchmark=benchmark,
            prompts=tests[0][0] + tests[1][0],
            accepted=tests[0][1] + tests[1][1],
            tasks=[0] * len(tests[0][0]) + [1] * len(tests[1][0]),
            early=early,
        )

    return run
