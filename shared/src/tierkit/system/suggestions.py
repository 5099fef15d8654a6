"""Suggestions for a misspelled name."""

import difflib
from collections.abc import Iterable


def find_nearest(name: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """The end of an error message: "; did you mean 'x'?", or nothing."""
    match = find_nearest(name, known)
    return f"; did you mean {match!r}?" if match else ""
