"""Independent checks. Each returns its own findings."""
