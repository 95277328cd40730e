"""Rows in memory or on disk, behind one pair of functions."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from iofm_ext.data.rows import Rows

_SCAN_ROWS = 1 << 16
_SCAN_SLOTS = 1 << 23
_SAMPLED_RUNS = 100


class StoredRows(Protocol):
    """Rows that need not fit in memory, such as the disk cache."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> Rows: ...


Source = Rows | StoredRows


def read(source: Source, start: int, stop: int) -> Rows:
    stop = min(stop, len(source))
    return source.take(slice(start, stop)) if isinstance(source, Rows) else source.read(start, stop)


def scan(source: Source) -> Iterator[Rows]:
    """All rows in order, a bounded number at a time."""
    slots = read(source, 0, 1).ids.shape[1] if len(source) else 1
    size = min(_SCAN_ROWS, _SCAN_SLOTS // max(slots, 1))
    for start in range(0, len(source), size):
        yield read(source, start, start + size)


def sample(source: Source, size: int) -> Rows:
    """All rows, or about `size` of them in short runs from all over, so that order does no harm."""
    if len(source) <= size:
        return read(source, 0, size)
    length = max(size // _SAMPLED_RUNS, 1)
    starts = (len(source) * run // _SAMPLED_RUNS for run in range(_SAMPLED_RUNS))
    return Rows.concat([read(source, start, start + length) for start in starts])


@dataclass(frozen=True)
class Survey:
    """What one pass over labelled rows tells."""

    mean_weight: float
    mean_label: float
    label_range: tuple[float, float]
    checksum: str


def checksum_of(tensors: Iterable[torch.Tensor], start: int = 0) -> int:
    for tensor in tensors:
        start = zlib.crc32(tensor.cpu().contiguous().numpy().data, start)
    return start


def survey(source: Source, task: str, role: str) -> Survey:
    """Check that the rows suit the task, and measure them. `role` names them in errors."""
    if not len(source):
        raise ValueError(f"there are no {role} rows")
    total_weight = total_label = 0.0
    lowest, highest = math.inf, -math.inf
    checksum = done = 0
    for rows in scan(source):
        rows = rows.to("cpu")
        if rows.labels is None:
            raise ValueError(f"the {role} rows have no labels")
        if task == "ranking" and rows.groups is None:
            raise ValueError(f"ranking needs a group, such as the user, for each {role} row")
        labels = rows.labels.double()
        weights = labels.new_ones(len(rows)) if rows.weights is None else rows.weights.double()
        faults = {
            "a label that is not finite": ~labels.isfinite(),
            "a label outside 0 to 1": ((labels < 0) | (labels > 1)) & (task == "binary"),
            "a weight that is negative or not finite": ~weights.isfinite() | (weights < 0),
        }
        for fault, found in faults.items():
            if found.any():
                row = done + int(found.nonzero()[0]) + 1
                raise ValueError(f"{role} row {row} has {fault}")
        done += len(rows)
        total_weight += float(weights.sum())
        total_label += float(weights @ labels)
        if len(counted := labels[weights > 0]):
            lowest, highest = min(lowest, float(counted.min())), max(highest, float(counted.max()))
        checksum = checksum_of(rows.tensors().values(), checksum)
    if total_weight == 0:
        raise ValueError(f"every {role} row has a weight of zero")
    mean_label = total_label / total_weight
    if task == "binary" and lowest == highest in (0, 1):  # a bias set for certainty cannot recover
        mean_label = (lowest * len(source) + 1) / (len(source) + 2)
    return Survey(
        mean_weight=total_weight / len(source),
        mean_label=mean_label,
        label_range=(lowest, highest),
        checksum=f"{len(source)} rows, {checksum:08x}",
    )
