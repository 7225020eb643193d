"""What isolation costs, as ratios in one run: ``python -m benchmarks.speed``."""
