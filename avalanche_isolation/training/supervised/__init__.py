"""Strategies: each is a thin ``SupervisedTemplate`` over a plugin."""
