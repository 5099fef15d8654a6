"""Placement, start and supervision of the ranks."""
