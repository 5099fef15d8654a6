"""The processes that hold the two frameworks, and their supervision."""
