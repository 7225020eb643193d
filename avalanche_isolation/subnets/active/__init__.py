"""The task in training, and what policies do with it."""
