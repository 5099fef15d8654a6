"""The target backend."""
