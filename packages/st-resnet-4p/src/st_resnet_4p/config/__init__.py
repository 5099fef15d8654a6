"""Profiles, data sources and the plan of a job. Nothing here imports MindSpore."""
