"""Running a study: planning its cells, and training them here or on Ray."""

# First, so that the package's files are noted before the slow imports read them.
from avalanche_isolation.experiments.running import digests  # noqa: F401
