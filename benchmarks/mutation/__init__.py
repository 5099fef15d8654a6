"""The mutation test of ms-pt-compare."""
