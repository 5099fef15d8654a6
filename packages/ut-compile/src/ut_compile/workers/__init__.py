"""The worker process that checks a net given by name."""
