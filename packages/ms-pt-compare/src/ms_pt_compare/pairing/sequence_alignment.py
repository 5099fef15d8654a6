"""The highest-scoring way to match two sequences without changing their order."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ms_pt_compare.numerics.sampling import Array

_MATCH, _SKIP_LEFT, _SKIP_RIGHT = range(3)


class Feature(NamedTuple):
    """A left and a right item earn `score` if their values are equal and not None."""

    score: float
    left_values: Sequence[Hashable]
    right_values: Sequence[Hashable]


def align_sequences(required: Sequence[Feature], bonuses: Sequence[Feature] = ()) -> list[tuple[int, int]]:
    """Pairs of indices. Two items may match only if they share one of the `required` features."""
    _, left, right = required[0]
    if list(left) == list(right) and None not in left:
        return [(index, index) for index in range(len(left))]
    features = [(feature.score, *_encode_values(feature)) for feature in (*required, *bonuses)]
    best_scores = np.zeros(len(right) + 1)
    moves = np.empty((len(left), len(right)), np.int8)
    for row in range(len(left)):
        scores = [score * (right_codes == left_codes[row]) for score, left_codes, right_codes in features]
        is_allowed = sum(scores[: len(required)]) > 0
        match_scores = np.where(is_allowed, best_scores[:-1] + sum(scores), -1)
        previous_row = best_scores[1:].copy()
        best_scores[1:] = np.maximum.accumulate(np.maximum(match_scores, previous_row))
        # A tie is a skip, so that the earliest of equal items is the one that matches.
        moves[row] = np.where(best_scores[1:] == best_scores[:-1], _SKIP_RIGHT, _MATCH)
        moves[row, best_scores[1:] == previous_row] = _SKIP_LEFT
    matches = []
    row, column = len(left) - 1, len(right) - 1
    while row >= 0 and column >= 0:
        move = int(moves[row, column])
        if move == _MATCH:
            matches.append((row, column))
        row, column = row - (move != _SKIP_RIGHT), column - (move != _SKIP_LEFT)
    return matches[::-1]


def _encode_values(feature: Feature) -> tuple[list[int], Array]:
    """Integer codes. The two sides' negative codes differ, so they never match."""
    codes: dict[Hashable, int] = {}
    left_codes = [
        -1 if value is None else codes.setdefault(value, len(codes)) for value in feature.left_values
    ]
    return left_codes, np.array([codes.get(value, -2) for value in feature.right_values], np.int64)
