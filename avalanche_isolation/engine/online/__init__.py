"""Tasks of unknown length, on streams whose boundaries are told or detected."""
