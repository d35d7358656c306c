"""Labelled regions of images, from masks, COCO files and vector layers."""
