"""Writing a model folder's tasks for other libraries."""
