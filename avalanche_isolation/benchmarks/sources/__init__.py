"""Readers of images, arrays and tables. They know nothing of streams."""
