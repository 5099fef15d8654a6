"""Runs of a cell in either mode, from a saved state and under a timeout."""
