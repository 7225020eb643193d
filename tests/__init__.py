"""A package, so that it hides the `tests` that Avalanche installs."""
