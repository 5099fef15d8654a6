"""The code behind noxfile.py."""
