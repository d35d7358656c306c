"""Training on labelled regions of images: a model that classifies every pixel."""
