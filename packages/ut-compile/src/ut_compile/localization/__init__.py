"""The search for the cell and the line of a fault."""
