"""Gates, output files and terminal output."""
