import pytest
from avalanche.core import SupervisedPlugin

from avalanche_isolation.training import LinearDecayPlugin
from avalanche_isolation.training.baselines import FineTuning
from tests import helpers as h


def test_the_rate_falls_linearly_and_starts_again():
    rates = []

    class Spy(SupervisedPlugin):
        def before_update(self, strategy, **kwargs):
            rates.append(strategy.optimizer.param_groups[0]["lr"])

    options = {"plugins": [LinearDecayPlugin(), Spy()], "train_mb_size": 16}
    strategy = h.make(FineTuning, h.mlp(), h.adam, train_epochs=2, **options)
    strategy.train(h.two_tasks(count=32).train_stream)
    assert rates == pytest.approx([0.01, 0.0075, 0.005, 0.0025] * 2)
    assert strategy.optimizer.param_groups[0]["lr"] == 0.01
