"""The interfaces between the core, the backends and the worker processes."""
