"""One module for each family of layers."""
