"""What all files of tables share, and those whose cells have types: Parquet and JSON Lines."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from iofm_ext.data.limits import check_columns
from iofm_ext.data.read.arrow import MOST_BLOCK_BYTES, arrow_cells, regrouped
from iofm_ext.data.read.blocks import FEW_ROWS, Block, Cells, Place, factorised
from iofm_ext.data.read.source import Header, Request, Source, block_rows
from iofm_ext.data.read.text import TextFile
from iofm_ext.data.settings import Reading

_MOST_BATCH_VALUES = 2**22


class Batch(NamedTuple):
    size: int
    cells: dict[int, Cells]  # by position
    typed: Mapping[int, pa.ChunkedArray] = {}  # the same, where the file says what type they have


class Opened(NamedTuple):
    names: list[str]
    read: Callable[[list[int]], Iterator[Batch]]  # the columns at some positions
    named: bool = True
    separator: str | None = None


@dataclass
class TableFile(Source):
    _file: TextFile
    _reading: Reading
    _partition: dict[str, str]  # the cells that its folders' names give it
    _varied: set[str]  # those that differ between files; others are read only if asked for
    _last: bool  # whether no file follows

    @property
    def path(self) -> str:
        return self._file.path

    @abstractmethod
    def _open(self, request: Request) -> Opened: ...

    def estimate_rows(self) -> int:
        return self._file.estimate_lines()

    def glance(self) -> Block | None:
        with suppress(ValueError):  # that is for the full reading to report
            return next(self.blocks(Request(glance=True)), None)
        return None

    def blocks(self, request: Request) -> Iterator[Block]:
        names, read, named, separator = self._open(request)
        reading = replace(self._reading, separator=separator)
        wanted = {*self._varied, *(request.columns or ()), *request.roles.values(), *request.kept}
        outer = [name for name in self._partition if named and name in wanted - set(names)]
        header = Header([*names, *outer], self.path, named)
        columns, roles = header.select(request)
        kept = {name: header.position(name, "output") for name in request.kept}
        used = {*columns.values(), *roles.values(), *kept.values()}
        first_row = 0
        for size, cells, typed in read(sorted(n for n in used if n < len(names))):
            for n, name in enumerate(outer, len(names)):
                cells[n] = [self._partition[name]], np.zeros(size, np.int32)
            place = Place(self.path, first_row, reading=reading)
            block = header.block(size, place, cells, columns, roles)
            block.kept = {k: typed[n] if n in typed else _array(*cells[n]) for k, n in kept.items()}
            yield block
            first_row += size


def _array(values: Any, codes: np.ndarray | None) -> pa.Array:
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError):  # JSON may mix types
        array = pa.array([None if value is None else str(value) for value in values])
    return array if codes is None else array.take(codes)


class ParquetFile(TableFile):
    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from pyarrow import parquet

        try:
            with open(self.path, "rb") as file:  # Arrow would take a path for an address
                yield parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"cannot read {self.path}: {str(error)[:300]}") from None

    def estimate_rows(self) -> int:
        with self._opened() as file:
            return int(file.metadata.num_rows)

    def _open(self, request: Request) -> Opened:
        with self._opened() as file:
            names = file.schema_arrow.names

        def read(used: list[int]) -> Iterator[Batch]:
            wanted = [names[n] for n in used or [0]]
            with self._opened() as file:
                rows = FEW_ROWS if request.glance else block_rows(len(names))
                batches = file.iter_batches(
                    _batch_rows(file.metadata, rows), columns=wanted, use_threads=False
                )
                for table in regrouped((pa.Table.from_batches([b]) for b in batches), rows):
                    typed = {n: table[names[n]] for n in used}
                    yield Batch(len(table), {n: arrow_cells(a) for n, a in typed.items()}, typed)

        return Opened(names, read)


def _batch_rows(metadata: Any, most: int) -> int:
    """Fewer rows where they hold long lists, which a small file can do."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    values = [
        sum(group.column(n).num_values for n in range(group.num_columns)) / group.num_rows
        for group in groups
        if group.num_rows
    ]
    return min(most, int(_MOST_BATCH_VALUES // max(values, default=1)) + 1)


class JsonLinesFile(TableFile):
    """An object on each line. A key that one leaves out is a missing value, as Spark writes it.

    Arrow's reader is not used: it turns text into dates and long ids into floats.
    """

    def _objects(self) -> Iterator[tuple[list[dict[str, Any]], int]]:
        """A chunk's rows, and its size."""
        first = 1
        for text in self._file.chunks():
            lines = text.removesuffix("\n").split("\n")
            filled, rows = list(filter(str.strip, lines)), []
            with suppress(ValueError, RecursionError):  # all at once is several times quicker
                rows = json.loads(f"[{','.join(filled)}]")
            if len(rows) != len(filled) or set(map(type, rows)) - {dict}:
                rows = [
                    self._object(line, n) for n, line in enumerate(lines, first) if line.strip()
                ]
            yield rows, len(text)
            first += len(lines)

    def _object(self, line: str, number: int) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if type(row := json.loads(line)) is dict:
                return row
        raise ValueError(
            f"{self.path}, line {number}: {line[:40]!r} is not a whole JSON object, which JSON "
            "Lines has on each line"
        )

    def _open(self, request: Request) -> Opened:
        wanted = {*(request.columns or ()), *request.roles.values(), *request.kept}
        keys: dict[str, None] = {}
        for rows, _ in self._objects():  # a key may show first on any line
            keys.update(dict.fromkeys(chain.from_iterable(rows)))
            check_columns(len(keys), self.path)
            if (request.glance or request.columns is not None) and keys and wanted <= keys.keys():
                break
        names = list(keys)

        def read(used: list[int]) -> Iterator[Batch]:
            waiting: dict[int, list[Any]] = {n: [] for n in used or [0]}
            first, size = waiting[min(waiting)], 0
            step = FEW_ROWS if request.glance else block_rows(len(names))
            for rows, length in chain(self._objects(), [([], MOST_BLOCK_BYTES)]):
                for n, cells in waiting.items():
                    name = names[n]
                    cells += [row.get(name) for row in rows]
                size += length
                while first and (len(first) >= step or size >= MOST_BLOCK_BYTES):
                    count = min(step, len(first))
                    yield Batch(
                        count, {n: factorised(cells[:step]) for n, cells in waiting.items()}
                    )
                    for cells in waiting.values():
                        del cells[:step]
                    size = 0 if rows else size

        return Opened(names, read)
