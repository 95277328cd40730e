"""What all files of tables share, and those whose cells have types: Parquet and JSON Lines."""

import json
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from iofm_ext.data.limits import check_columns
from iofm_ext.data.read.arrow import arrow_cells
from iofm_ext.data.read.blocks import Block, factorised
from iofm_ext.data.read.source import Batch, Header, Reader, Request, Source, plain_name
from iofm_ext.data.read.text import TextFile
from iofm_ext.data.settings import Reading

_MOST_BLOCK_BYTES = 2**27
_MOST_BATCH_VALUES = 2**22


def regrouped(
    runs: Iterable[tuple[Any, int]], rows: int, join: Callable[[Any], Any] = pa.concat_tables
) -> Generator[Any]:
    """Runs of rows with their bytes as runs of `rows`, or of fewer if they are very long.

    Blocks are then alike in every format.
    """
    waiting, size = [], 0
    for run, length in runs:
        waiting.append(run)
        size += length
        while sum(map(len, waiting)) >= rows or size > _MOST_BLOCK_BYTES:
            joined = join(waiting)
            yield joined[:rows]
            waiting, size = [joined[rows:]], 0
    if sum(map(len, waiting)):
        yield join(waiting)


@dataclass(eq=False, repr=False)
class TableFile(Source):
    _file: TextFile
    _reading: Reading
    _partition: dict[str, str]  # the cells that its folders' names give it
    _varied: set[str]  # those that differ between files; others are read only if asked for
    _peers: list[Source]  # all the files that are read as one, in order

    @property
    def path(self) -> str:
        return self._file.path

    def estimate_rows(self) -> int:
        return self._file.estimate_lines()

    def _blocks(
        self, request: Request, header: Header, read: Reader, separator: str | None = None
    ) -> Iterator[Block]:
        """The file's own columns, which `read` gives, and those of its folders' names."""
        names, wanted = header.names, self._varied | request.names
        outer = [name for name in self._partition if header.named and name in wanted - set(names)]

        def read_all(used: list[int]) -> Iterator[Batch]:
            for size, cells, typed in read([n for n in used if n < len(names)]):
                for n, name in enumerate(outer, len(names)):
                    cells[n] = [self._partition[name]], np.zeros(size, np.int32)
                yield size, cells, typed

        whole = Header([*names, *outer], self.path, header.named)
        return whole.blocks(request, read_all, replace(self._reading, separator=separator))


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

    def blocks(self, request: Request) -> Iterator[Block]:
        with self._opened() as file:
            names = file.schema_arrow.names

        def read(used: list[int]) -> Iterator[Batch]:
            wanted, rows = [names[n] for n in used or [0]], request.block_rows(len(names))
            with self._opened() as file:
                step = _batch_rows(file.metadata, rows)
                batches = file.iter_batches(step, columns=wanted, use_threads=False)
                runs = ((pa.Table.from_batches([b]), b.get_total_buffer_size()) for b in batches)
                for table in regrouped(runs, rows):
                    typed = {n: table[names[n]] for n in used}
                    yield len(table), {n: arrow_cells(a) for n, a in typed.items()}, typed

        return self._blocks(request, Header(names, self.path), read)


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

    def _keys_so_far(self) -> Iterator[dict[str, None]]:
        keys: dict[str, None] = {}
        for rows, _ in self._objects():
            keys.update(dict.fromkeys(chain.from_iterable(rows)))
            check_columns(len(keys), self.path)
            yield keys

    @cached_property
    def _keys(self) -> list[str]:
        return list(max(self._keys_so_far(), key=len, default=()))

    def _names(self, request: Request) -> list[str]:
        """A key may show first on any line, and in any of the files."""
        if request.glance or request.columns is not None:
            for keys in self._keys_so_far():
                if keys and request.names <= keys.keys():
                    return list(keys)
        if not self._keys:
            raise ValueError(f"{self.path} is empty")
        others = (peer._keys for peer in self._peers if isinstance(peer, JsonLinesFile))
        found = {plain_name(key): key for key in dict.fromkeys(chain.from_iterable(others))}
        own = set(map(plain_name, self._keys))
        lacking = [name for name in request.gappy if plain_name(name) not in found]
        if lacking and not request.partial:
            warnings.warn(
                f"no line of {self.path} has {', '.join(map(repr, lacking))}: taken as missing",
                stacklevel=2,
            )
            found |= {plain_name(name): name for name in lacking}
        return self._keys + [key for plain, key in found.items() if plain not in own]

    def blocks(self, request: Request) -> Iterator[Block]:
        names = self._names(request)

        def read(used: list[int]) -> Iterator[Batch]:
            wanted = [names[n] for n in used or [0]]
            runs = ((_cells_under(wanted, rows), size) for rows, size in self._objects())
            for cells in regrouped(runs, request.block_rows(len(names)), np.concatenate):
                yield len(cells), {n: factorised(cells[:, at]) for at, n in enumerate(used)}, {}

        return self._blocks(request, Header(names, self.path), read)


def _cells_under(keys: list[str], rows: list[dict[str, Any]]) -> np.ndarray:
    return np.stack([np.fromiter([row.get(key) for row in rows], object) for key in keys], 1)
