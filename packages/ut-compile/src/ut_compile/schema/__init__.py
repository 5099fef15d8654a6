"""The options and the report, as plain data and as text."""
