"""Stored runs, and their summaries in the terminal, in Markdown and in HTML."""
