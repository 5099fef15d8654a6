"""Files, processes, imports and command lines. Nothing here knows about models or tests."""
