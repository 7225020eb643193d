"""The evidence of docs/growing.md: the classifier of ``learn``, beside its rivals."""
