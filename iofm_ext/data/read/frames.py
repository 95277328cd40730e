"""Data that is already in memory: frames, dicts, arrays and sparse matrices.

No library is imported for this: an object of one is recognised by its module's name.
"""

import copy
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iofm_ext.data.limits import MAX_INDEX, MAX_ROW_FEATURES
from iofm_ext.data.read.blocks import FEW_ROWS, Block, Cells, Column, Entries, Place, factorised
from iofm_ext.data.read.source import Batch, Header, Request, Source, positional_names
from iofm_ext.data.settings import Reading

_ORIGIN = "the data"
_TELLING_ROWS = 1000  # in which most columns differ
_ARROW_ROWS = 256  # from here on a polars column is quicker to read through Arrow


@functools.lru_cache(64)
def library_of(kind: type) -> str:
    """The package that defines a class, or the class that it extends."""
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((name for name in packages if name in ("pandas", "polars", "pyarrow", "scipy")), "")


def cells_of(series: Any, start: int, stop: int) -> Cells:
    """A stretch of a list, an array or any library's column."""
    if isinstance(series, (list, tuple, np.ndarray)):
        return factorised(series[start:stop])
    library = library_of(series.__class__)
    if library == "pandas":
        series = series if stop - start == len(series) else series.iloc[start:stop]
        in_arrow = getattr(series.dtype, "storage", None) == "pyarrow"
        if not (in_arrow and (series.dtype.type is str or series.dtype.kind == "M")):
            return _pandas_cells(series)
        series = series.array.__arrow_array__()
    elif library == "polars":
        series = series[start:stop]
        if len(series) < _ARROW_ROWS or series.dtype.is_object():  # Arrow has only their addresses
            return factorised(series.to_list())
        series = series.to_arrow()
    else:
        series = series[start:stop]

    from iofm_ext.data.read.arrow import arrow_cells

    return arrow_cells(series)


def _pandas_cells(series: Any) -> Cells:
    if series.dtype.kind == "M":
        return factorised(series.to_numpy("datetime64[s]"))
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iufbmO":
        return factorised(series.to_numpy())
    try:
        codes, values = series.array.factorize(use_na_sentinel=False)
    except (TypeError, NotImplementedError):  # cells that are lists
        return series.tolist(), None
    return np.asarray(values.astype(object)).tolist(), codes.astype(np.int32)


def as_series(data: Any, what: str, vectors: bool = False) -> Any:
    """Something that `cells_of` takes. With `vectors`, a matrix has one in each row."""
    library = library_of(data.__class__)
    is_column = hasattr(data, "iloc") if library == "pandas" else library in ("polars", "pyarrow")
    if isinstance(data, (list, tuple)) or (is_column and len(getattr(data, "shape", "1")) == 1):
        return data
    array = np.asarray(data)
    if vectors and array.ndim == 2 and array.shape[1] > 1:
        return array
    if array.ndim == 0 or array.size != len(array):
        raise ValueError(f"{what} must have one value for each row, not the shape {array.shape}")
    return array.reshape(-1)


@dataclass
class _Table:
    names: Sequence[Any] | None  # None: the columns have only positions
    width: int
    size: int
    series: Callable[[int], Any]


def _pandas_table(frame: Any) -> _Table:
    (size, width), names = frame.shape, frame.columns.tolist()
    if names == list(range(width)):
        names = None
    if size > FEW_ROWS:
        return _Table(names, width, size, lambda position: frame.iloc[:, position])
    # pandas takes longer to hand over short columns one by one than it takes to encode them.
    if size == 1:
        cell = frame.iat
        return _Table(names, width, size, lambda position: [cell[0, position]])
    return _Table(names, width, size, frame.to_numpy(object).T.tolist().__getitem__)


def _table_of(data: Any) -> _Table:
    library = library_of(data.__class__)
    if library == "pandas" and data.ndim == 2:
        return _pandas_table(data)
    if library == "polars" and hasattr(data, "to_series"):
        return _Table(data.columns, data.width, data.height, data.get_columns().__getitem__)
    if library == "pyarrow" and hasattr(data, "column_names"):
        return _Table(data.column_names, data.num_columns, data.num_rows, data.column)
    if library == "pandas":
        data = data.to_dict()  # a row
    if isinstance(data, Mapping):
        return _table_of_columns(data)
    if isinstance(data, (list, tuple)) and data and all(isinstance(row, Mapping) for row in data):
        names = list(dict.fromkeys(name for row in data for name in row))
        return _Table(names, len(names), len(data), lambda n: [row.get(names[n]) for row in data])
    array = np.asarray(data, object if isinstance(data, (list, tuple)) else None)
    if array.ndim == 0:
        raise TypeError(f"cannot read rows from a {type(data).__name__}")
    if array.ndim != 2:
        raise ValueError(f"the data must have rows and columns, not the shape {array.shape}")
    return _Table(None, array.shape[1], len(array), array.T.__getitem__)


def _is_single(value: Any) -> bool:
    return isinstance(value, (str, bytes)) or not hasattr(value, "__len__")


def _table_of_columns(data: Mapping[Any, Any]) -> _Table:
    """A dict of columns or, if any of its values is a single one, one row."""
    names = list(data)
    if any(map(_is_single, data.values())):
        cells = [[value] for value in data.values()]
    else:
        cells = [as_series(value, f"column {name!r}", True) for name, value in data.items()]
        for name, series in zip(names, cells, strict=True):
            if len(series) != len(cells[0]):
                raise ValueError(
                    f"column {name!r} has {len(series)} rows, but {names[0]!r} has {len(cells[0])}"
                )
    return _Table(names, len(names), len(cells[0]) if cells else 0, cells.__getitem__)


def _name_of(name: Any) -> str:
    return f"column{name}" if isinstance(name, numbers.Integral) else str(name)


def _first_cells(series: Any, rows: int) -> list[Any]:
    return Column("", *cells_of(series, 0, rows), Place(_ORIGIN)).cells_by_row()


class Frame(Source):
    def __init__(self, data: Any, reading: Reading) -> None:
        self._table = _table_of(data)
        self._reading = replace(reading, separator=None) if reading.separator else reading

    def estimate_rows(self) -> int:
        return self._table.size

    def without(self, name: str) -> "Frame":
        """Nothing reads a column that has no name."""
        frame, names = copy.copy(self), self._table.names or ()
        frame._table = replace(self._table, names=["" if _name_of(n) == name else n for n in names])
        return frame

    def columns_equal_to(self, series: Any) -> list[str]:
        table = self._table

        def agrees(position: int, rows: int) -> bool:
            with suppress(TypeError, ValueError):  # pandas' NA and arrays compare to no truth
                return _first_cells(table.series(position), rows) == _first_cells(series, rows)
            return False

        stops = (min(_TELLING_ROWS, table.size), table.size)
        named = enumerate(table.names or () if len(series) == table.size else ())
        return [_name_of(name) for n, name in named if all(agrees(n, stop) for stop in stops)]

    def blocks(self, request: Request) -> Iterator[Block]:
        table = self._table
        if table.names is not None:
            names = [name if isinstance(name, str) else _name_of(name) for name in table.names]
            header = Header(names, _ORIGIN)
        elif not request.entries:
            header = Header(positional_names(table.width, request), _ORIGIN, named=False)
        else:
            from scipy.sparse import csr_array

            matrix = np.array([table.series(n) for n in range(table.width)], np.float64).T
            return SparseMatrix(csr_array(matrix)).blocks(request)

        def read(used: list[int]) -> Iterator[Batch]:
            columns, step = {n: table.series(n) for n in used}, request.block_rows(table.width)
            for start in range(0, table.size, step):
                stop = min(start + step, table.size)
                yield stop - start, {n: cells_of(c, start, stop) for n, c in columns.items()}, {}

        return header.blocks(request, read, self._reading)


class SparseMatrix(Source):
    """A SciPy sparse matrix, read as libFM rows."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix = (matrix.reshape(1, -1) if matrix.ndim == 1 else matrix).tocsr()
        if matrix.shape[1] > MAX_INDEX + 1:
            raise ValueError(f"a sparse matrix may have at most {MAX_INDEX + 1:,} columns")

    def estimate_rows(self) -> int:
        return int(self._matrix.shape[0])

    def blocks(self, request: Request) -> Iterator[Block]:
        return self._dense_blocks(request) if request.columns else self._sparse_blocks(request)

    def _dense_blocks(self, request: Request) -> Iterator[Block]:
        """For a model that was trained on an array."""
        positional_names(self._matrix.shape[1], request)  # refuses another width
        step = request.block_rows(self._matrix.shape[1])
        for start in range(0, self._matrix.shape[0], step):
            dense = Frame(self._matrix[start : start + step].toarray(), Reading())
            for block in dense.blocks(request):
                block.place.first_row += start
                yield block

    def _sparse_blocks(self, request: Request) -> Iterator[Block]:
        longest = int(np.diff(self._matrix.indptr).max(initial=1))
        if longest > MAX_ROW_FEATURES:
            raise ValueError(f"a row may have at most {MAX_ROW_FEATURES:,} features")
        step = request.block_rows(longest)
        for start in range(0, self._matrix.shape[0], step):
            part, place = self._matrix[start : start + step], Place(_ORIGIN, start)
            part.sum_duplicates()
            wrong = ~(np.abs(part.data) <= np.finfo(np.float32).max)
            if wrong.any():
                at = int(wrong.argmax())
                where = place.of(int(np.searchsorted(part.indptr, at, "right")) - 1)
                raise ValueError(
                    f"{where}, column {part.indices[at]}: the value is NaN or infinite"
                )
            lengths, indexes = np.diff(part.indptr).astype(np.int64), part.indices.astype(np.uint32)
            entries = Entries(lengths, indexes, part.data.astype(np.float32), width=part.shape[1])
            yield Block(len(lengths), place, entries=entries)
