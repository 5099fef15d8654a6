"""The tests that qualify a framework build on a machine."""
