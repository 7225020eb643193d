"""Training, predicting and saving with isolated tasks. It imports no Avalanche."""
