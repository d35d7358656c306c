"""Pretrained networks: their sources, their conversion, and their execution."""
