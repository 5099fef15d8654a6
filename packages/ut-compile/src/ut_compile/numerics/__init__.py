"""Comparison of arrays. Nothing here imports MindSpore."""
