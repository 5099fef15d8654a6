"""Plain data that every stage shares: traces, options, fixes and results."""
