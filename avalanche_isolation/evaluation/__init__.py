"""``metrics`` for Avalanche's evaluator, ``scores``, ``answers`` and ``plots``."""
