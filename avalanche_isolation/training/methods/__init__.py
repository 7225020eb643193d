"""The isolation methods, one to a file."""
