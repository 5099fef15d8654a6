"""Device detection and tier selection. It needs only the standard library."""
