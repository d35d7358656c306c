"""Anomaly detection: scoring a patch by what a dictionary of normal ones cannot reconstruct."""
