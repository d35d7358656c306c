"""Active learning: which images to label next, and how accurate the labels make a model."""
