"""Text, tables and files that present a result."""
