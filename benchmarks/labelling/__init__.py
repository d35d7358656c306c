"""Benchmarks of `dsc select` and `dsc label`."""
