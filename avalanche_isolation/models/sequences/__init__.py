"""Models whose outputs are sequences: their texts, their answers and their exports.

This package imports no Avalanche.
"""
