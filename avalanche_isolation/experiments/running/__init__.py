"""Running a study: planning its cells, training them, and the two backends."""
