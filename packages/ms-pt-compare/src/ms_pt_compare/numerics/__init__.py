"""Tensor comparison, tensor samples and the table of tolerances."""
