"""Runs of the target beside the reference's tensors, and the divergences that they show."""
