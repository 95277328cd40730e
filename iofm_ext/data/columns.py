"""A run of raw rows, in the form that every reader hands to the encoder."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np

from iofm_ext.data.keys import AMBIGUOUS, INFINITIES, MISSING, Key, key_of, keys_of_array

FEW_ROWS = 32  # too few to be worth looking for repeated values


@dataclass
class Spelling:
    """A column's conventions, shared by its blocks so that what one shows holds for the next."""

    decimal: str | None = None
    day_first: bool | None = None


@dataclass
class Place:
    """Where a block's rows come from."""

    origin: str
    first_row: int = 0
    lines: np.ndarray | None = None

    def of(self, row: int) -> str:
        if self.lines is not None:
            return f"{self.origin}, line {self.lines[row]}"
        return f"{self.origin}, row {self.first_row + row + 1}"


class Column:
    """Cells as their distinct `values`, and `codes` that say which one each row holds.

    Work on a value is then done once however often it occurs. Without codes, each row has its own.
    """

    __slots__ = ("_keys", "_numbers", "codes", "name", "place", "spelling", "values")

    def __init__(
        self,
        name: str,
        values: Sequence[Any] | np.ndarray,
        codes: np.ndarray | None,
        place: Place,
        spelling: Spelling,
    ) -> None:
        self.name, self.values, self.codes = name, values, codes
        self.place, self.spelling = place, spelling
        self._keys: list[Key] | None = None
        self._numbers: np.ndarray | None = None

    @property
    def keys(self) -> list[Key]:
        if self._keys is None:
            if isinstance(self.values, np.ndarray):
                self._keys = keys_of_array(self.values)
            else:
                self._keys = list(map(key_of, self.values, repeat(self.spelling.decimal)))
        return self._keys

    def key(self, position: int) -> Key:
        if self._keys is None:
            return key_of(self.values[position], self.spelling.decimal)
        return self._keys[position]

    def look_up(self, table: dict[Key, int], default: int) -> list[int]:
        """The entry for each value's key. Most values are their own key, so that is tried first."""
        if self._keys is None and not isinstance(self.values, np.ndarray):
            try:
                found = list(map(table.get, self.values, repeat(default)))
            except TypeError:  # cells that are lists
                found = [default] * len(self.values)
            values, decimal, position = self.values, self.spelling.decimal, -1
            for _ in range(found.count(default)):
                position = found.index(default, position + 1)
                found[position] = table.get(key_of(values[position], decimal), default)
            return found
        return list(map(table.get, self.keys, repeat(default)))

    @property
    def numbers(self) -> np.ndarray:
        """Each value as float64, NaN if it is missing or a word. Infinity is an error."""
        if self._numbers is None:
            numbers = [
                self._no_number(position, key) if isinstance(key, str) else key
                for position, key in enumerate(self.keys)
            ]
            self._numbers = np.array(numbers, np.float64)
        return self._numbers

    def _no_number(self, position: int, text: str) -> float:
        if text in INFINITIES:
            raise self.error(position, "is infinite")
        if "," in text and AMBIGUOUS.fullmatch(text):
            problem = "may have a decimal comma or a thousands comma: set decimal to ',' or '.'"
            raise self.error(position, problem)
        return math.nan

    def required_numbers(self, allow_missing: bool = False) -> np.ndarray:
        """`numbers`, where a word is an error too."""
        for position in np.flatnonzero(np.isnan(self.numbers)).tolist():
            if self.keys[position] != MISSING or not allow_missing:
                raise self.error(position, "is not a number")
        return self.numbers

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
            return Column(self.name, self.values[rows], None, place, self.spelling)
        held, codes = np.unique(self.codes[rows], return_inverse=True)
        values = self.values
        values = values[held] if isinstance(values, np.ndarray) else [values[n] for n in held]
        return Column(self.name, values, codes, place, self.spelling)

    def first_row(self, position: int) -> int:
        return position if self.codes is None else int(np.argmax(self.codes == position))

    def raw(self, position: int) -> Any:
        """A value as it was given, but never as a NumPy scalar."""
        value = self.values[position]
        return value.item() if isinstance(value, (np.number, np.bool_, np.str_)) else value

    def error(self, position: int, problem: str) -> ValueError:
        """An error about a value, placed at the first row that holds it."""
        where = f"{self.place.of(self.first_row(position))}, column {self.name!r}"
        if self.keys[position] == MISSING:
            return ValueError(f"{where}: the value is missing")
        shown = repr(self.raw(position))
        return ValueError(f"{where}: {shown[:60]}{'...' * (len(shown) > 60)} {problem}")


Cells = tuple[Sequence[Any] | np.ndarray, np.ndarray | None]  # a Column's values and codes


def factorised(cells: Sequence[Any] | np.ndarray) -> Cells:
    """The values and codes of a list or of a one-dimensional array."""
    if isinstance(cells, np.ndarray):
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
    return list(positions), np.fromiter(map(positions.__getitem__, cells), np.int32, len(cells))


@dataclass
class Entries:
    """The `index:value` or `field:index:value` entries of libFM-like rows, row after row."""

    lengths: np.ndarray  # [rows]
    indexes: np.ndarray  # int64 [entries]
    values: np.ndarray  # float32 [entries]
    fields: np.ndarray | None = None  # int64 [entries]


@dataclass
class Block:
    """Rows as named `columns` or as `entries`; `roles` holds their label, weight and group."""

    size: int
    place: Place
    columns: dict[str, Column] = field(default_factory=dict)
    entries: Entries | None = None
    roles: dict[str, Column] = field(default_factory=dict)
    layout: Sequence[str] = ()  # every column of the table, in order
    named: bool = True  # False where those names were made up from positions

    @classmethod
    def of_table(
        cls,
        size: int,
        place: Place,
        read: dict[int, Column],
        columns: dict[str, int],
        roles: dict[str, int],
        layout: Sequence[str],
        named: bool,
    ) -> Block:
        """From the columns that were read, and the positions that `Header.select` gave."""
        by_name = {name: read[position] for name, position in columns.items()}
        by_role = {role: read[position] for role, position in roles.items()}
        return cls(size, place, by_name, None, by_role, layout, named)

    def parts(self, size: int) -> Iterator[Block]:
        """A table's rows, `size` at a time."""
        for start in range(0, self.size, size):
            rows = slice(start, start + size)
            place = Place(self.place.origin, self.place.first_row + start)
            columns, roles = (
                {name: column.part(rows, place) for name, column in named.items()}
                for named in (self.columns, self.roles)
            )
            count = min(size, self.size - start)
            yield replace(self, size=count, place=place, columns=columns, roles=roles)


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each of a series of runs."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
