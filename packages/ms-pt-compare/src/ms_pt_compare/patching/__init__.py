"""Source edits that remove faults, and the search that confirms them by running the patched source."""
