"""Reading a user's data set into memory, so that every run of a check gets the same batches."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from st_fit.report import Verdict
from st_fit.trace import Batch
from tierkit.errors import InputError


@dataclass(frozen=True)
class Sample:
    name: str
    batches: list[Batch]
    announced: int
    epoch_lengths: list[int]
    """Of the first two epochs. Empty if the data set is too long to be read to its end."""


def read_sample(name: str, dataset: Any, max_batches: int | None) -> Sample:
    try:
        announced = dataset.get_dataset_size()
        # One iterator for both epochs, as in fit: a generator that is spent after the first shows only so.
        rows = dataset.create_tuple_iterator(num_epochs=2, output_numpy=True)
        try:
            if max_batches is not None and announced > max_batches:
                batches = [_copy_batch(name, row) for row in islice(rows, max_batches)]
                return Sample(name, batches, announced, [] if len(batches) == max_batches else [len(batches)])
            # One more than announced shows a data set that is longer, even an endless one.
            batches = [_copy_batch(name, row) for row in islice(rows, announced + 1)]
            lengths = [len(batches)]
            if batches and len(batches) == announced:
                lengths.append(sum(1 for _ in islice(rows, announced + 1)))
            return Sample(name, batches, announced, lengths)
        finally:
            rows.stop()
    except RuntimeError as error:
        raise InputError(f"{name} cannot be read: {str(error).strip()}") from error


def _copy_batch(name: str, row: list[Any]) -> Batch:
    if not all(isinstance(column, np.ndarray) and column.dtype.kind in "biufc" for column in row):
        raise InputError(f"{name} has a column that is not an array of numbers; check_fit cannot replay it")
    return tuple(np.array(column) for column in row)


def check_data(samples: list[Sample]) -> Verdict:
    for sample in samples:
        for epoch, length in enumerate(sample.epoch_lengths, 1):
            if length != sample.announced:
                gave = "more" if length > sample.announced else length
                hint = "" if length else ": pass GeneratorDataset the generator's function, not its result"
                detail = f"{sample.name} announces {sample.announced} batches, but epoch {epoch} gave {gave}"
                return Verdict("data", "broken", detail + hint)
    if cut := [sample for sample in samples if not sample.epoch_lengths]:
        parts = (f"the first {len(s.batches)} of {s.name}'s {s.announced} batches" for s in cut)
        return Verdict(
            "data", "unchecked", f"only {' and '.join(parts)} were used; max_batches=None uses all"
        )
    return Verdict("data", "kept")
