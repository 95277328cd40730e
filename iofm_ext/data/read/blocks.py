"""A run of raw rows, in the form that every reader hands to the encoder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from iofm_ext.data.settings import Reading

FEW_ROWS = 32  # too few to be worth looking for repeated values


@dataclass(slots=True)
class Place:
    """Where a block's rows come from."""

    origin: str
    first_row: int = 0
    lines: np.ndarray | None = None
    # What the user has said of them. It has a separator if, and only if, they are untyped text.
    reading: Reading = Reading()  # noqa: RUF009

    def of(self, row: int) -> str:
        if self.lines is not None:
            return f"{self.origin}, line {self.lines[row]}"
        return f"{self.origin}, row {self.first_row + row + 1}"


@dataclass(slots=True, eq=False)
class Column:
    """Cells as their distinct `values`, and `codes` that say which one each row holds.

    Work on a value is then done once however often it occurs. Without codes, each row has its own.
    """

    name: str
    values: Sequence[Any] | np.ndarray
    codes: np.ndarray | None
    place: Place

    @property
    def cells(self) -> Sequence[Any]:
        """`values` as Python's own objects."""
        return self.values.tolist() if isinstance(self.values, np.ndarray) else self.values

    def cells_by_row(self) -> list[Any]:
        cells = self.cells
        return list(cells) if self.codes is None else [cells[code] for code in self.codes.tolist()]

    def per_row(self, per_value: np.ndarray) -> np.ndarray:
        return per_value if self.codes is None else per_value.take(self.codes, axis=0)

    def totals(self, per_row: np.ndarray) -> np.ndarray:
        """For each value, the sum of `per_row` over the rows that hold it."""
        if self.codes is None:
            return per_row.astype(np.float64)
        return np.bincount(self.codes, per_row, len(self.values))

    def part(self, rows: slice, place: Place) -> Column:
        """Some of the rows, with only the values that they hold."""
        if self.codes is None:
            return Column(self.name, self.values[rows], None, place)
        held, codes = np.unique(self.codes[rows], return_inverse=True)
        values = self.values
        values = values[held] if isinstance(values, np.ndarray) else [values[n] for n in held]
        return Column(self.name, values, codes, place)

    def raw(self, position: int) -> Any:
        """A value as it was given, but never as a NumPy scalar."""
        value = self.values[position]
        return value.item() if isinstance(value, (np.number, np.bool_, np.str_)) else value

    def error(self, position: int, problem: str | None) -> ValueError:
        """An error about a value, at the first row that holds it. No `problem`: it is missing."""
        row = position if self.codes is None else int(np.argmax(self.codes == position))
        where = f"{self.place.of(row)}, column {self.name!r}"
        if problem is None:
            return ValueError(f"{where}: the value is missing")
        shown = repr(self.raw(position))
        return ValueError(f"{where}: {shown[:60]}{'...' * (len(shown) > 60)} {problem}")


Cells = tuple[Sequence[Any] | np.ndarray, np.ndarray | None]  # a Column's values and codes


def factorised(cells: Sequence[Any] | np.ndarray) -> Cells:
    """The values and codes of a list or of an array, whose rows may be vectors."""
    if isinstance(cells, np.ndarray):
        if cells.ndim > 1:
            return cells, None
        if cells.dtype.kind == "M":
            cells = np.datetime_as_string(cells, unit="s")
        elif cells.dtype.kind == "m":
            cells = cells / np.timedelta64(1, "s")
        if cells.dtype.kind in "iuf" and len(cells) > FEW_ROWS:
            values, codes = np.unique(cells, return_inverse=True)
            return values, codes.astype(np.int32)
        return factorised(cells.tolist())
    if len(cells) <= FEW_ROWS:
        return cells, None
    try:
        positions = {value: n for n, value in enumerate(dict.fromkeys(cells))}
    except TypeError:  # cells that are lists
        return cells, None
    if (0 in positions or 1 in positions) and {bool, int} <= set(map(type, cells)):
        return cells, None  # to a dict, True is 1
    return list(positions), np.fromiter(map(positions.__getitem__, cells), np.int32, len(cells))


@dataclass
class Entries:
    """The `index:value` or `field:index:value` entries of libFM-like rows, row after row."""

    lengths: np.ndarray  # [rows]
    indexes: np.ndarray  # uint32 [entries]
    values: np.ndarray | None  # float32 [entries]; None stands for ones
    fields: np.ndarray | None = None  # unsigned [entries]
    width: int | None = None  # of the matrix that they come from


@dataclass(slots=True)
class Block:
    """Rows as named `columns` or as `entries`; `roles` holds their label, weight and the like."""

    size: int
    place: Place
    columns: dict[str, Column] = field(default_factory=dict)
    entries: Entries | None = None
    roles: dict[str, Column] = field(default_factory=dict)
    layout: Sequence[str] = ()  # every column of the table, in order
    named: bool = True  # False where those names were made up from positions
    role_names: dict[str, str | None] = field(default_factory=dict)  # None: given beside the rows
    kept: dict[str, Any] = field(default_factory=dict)  # Arrow arrays of cells as they were written

    def parts(self, size: int) -> Iterator[Block]:
        """A table's rows, `size` at a time."""
        for start in range(0, self.size, size):
            rows = slice(start, start + size)
            place = replace(self.place, first_row=self.place.first_row + start)
            columns, roles = (
                {name: column.part(rows, place) for name, column in named.items()}
                for named in (self.columns, self.roles)
            )
            count = min(size, self.size - start)
            yield replace(self, size=count, place=place, columns=columns, roles=roles)


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each of a series of runs."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
