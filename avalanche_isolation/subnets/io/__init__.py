"""The file format, its migrations, and the names and records in it."""
