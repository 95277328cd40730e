"""Encoded rows on disk, for logs that are larger than memory."""

import bisect
import os
import tempfile
import threading
import weakref

import numpy as np
import torch

from iofm_ext.data.rows import Rows


class RowCache:
    """Rows appended to a file in `folder`, and read back by range. Several threads may read.

    The file has no name, so its space is freed when the cache goes, even if the process is killed.
    It is read rather than mapped, so that resident memory does not grow with it.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        os.makedirs(folder, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        # Rows that were appended together: their shapes and types, and where each tensor starts.
        self._segments: list[tuple[Rows, dict[str, int]]] = []
        self._starts = [0]
        self._no_rows: Rows | None = None  # as wide as the widest segment; has values if any does

    def __len__(self) -> int:
        return self._starts[-1]

    def append(self, rows: Rows) -> None:
        offsets = {}
        with self._lock:
            for name, tensor in rows.tensors().items():
                offsets[name] = self._file.seek(0, os.SEEK_END)
                self._file.write(tensor.contiguous().numpy().data)
            self._file.flush()
        empty = rows.map(lambda tensor: tensor[:0].clone())
        self._no_rows = empty if self._no_rows is None else Rows.concat([self._no_rows, empty])
        self._segments.append((empty, offsets))
        self._starts.append(len(self) + len(rows))

    def read(self, start: int, stop: int) -> Rows:
        """Rows `start` to `stop`. Every range comes back with the same widths and tensors."""
        if self._no_rows is None or not 0 <= start <= stop <= len(self):
            raise IndexError(f"rows {start} to {stop} are not in a cache of {len(self)}")
        parts = [self._no_rows]
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[number], min(self._starts[number + 1], stop)
            parts.append(self._read(*self._segments[number], start - first, end - start))
            start = end
        return Rows.concat(parts)

    def _read(self, empty: Rows, offsets: dict[str, int], skip: int, count: int) -> Rows:
        tensors = {}
        for name, like in empty.tensors().items():
            array = np.empty((count, *like.shape[1:]), like.numpy().dtype)
            with self._lock:
                self._file.seek(offsets[name] + skip * array[0].nbytes)
                self._file.readinto(array.data)
            tensors[name] = torch.from_numpy(array)
        return Rows(widths=empty.widths, fieldless=empty.fieldless, **tensors)
