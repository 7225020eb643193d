"""Running a study: planning its cells, training them, and the two backends."""

# First, so that the package's files are hashed before the slow imports read them.
from avalanche_isolation.experiments.running import package_code  # noqa: F401
