"""A model folder on disk: its manifest, its base and its tasks."""
