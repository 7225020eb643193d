"""Files, and plain modules that need no part of this package."""
