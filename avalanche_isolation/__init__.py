"""Parameter isolation for Avalanche."""
