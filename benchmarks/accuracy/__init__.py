"""Accuracy on public image sets: `python -m benchmarks.accuracy --help`."""
