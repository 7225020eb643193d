"""A model folder: learning tasks into it, predicting from it, and shipping it.

Only training imports Avalanche, so that predictions start quickly.
"""

from typing import TYPE_CHECKING

from avalanche_isolation._lazy import lazy_names

if TYPE_CHECKING:
    from avalanche_isolation.learner.learner import Learner
    from avalanche_isolation.learner.outcomes import (
        AnswerEvaluation,
        Evaluation,
        Learned,
        Prediction,
    )

__all__ = ["AnswerEvaluation", "Evaluation", "Learned", "Learner", "Prediction"]
__getattr__, __dir__ = lazy_names(__name__, "outcomes", Learner="learner")
