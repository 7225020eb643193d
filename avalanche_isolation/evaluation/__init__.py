"""``metrics`` for Avalanche's evaluator, GEM's ``scores``, and ``plots``."""
