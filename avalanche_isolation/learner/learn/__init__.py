"""Training tasks, and adding them to a model folder."""
