"""Answering inputs with a model folder, and counting the answers."""
