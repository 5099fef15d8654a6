"""The only code that imports a framework."""
