"""A few cells of a column, from all over the training data."""

from collections.abc import Container, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from iofm_ext.data.cells.numbers import may_be_thousands
from iofm_ext.data.cells.text import text_of
from iofm_ext.data.read.blocks import Block, Column
from iofm_ext.data.spelling import MISSING_WORDS, SEQUENCES, decimal_mark

FEW_NUMBERS = 100  # so few may be codes, such as versions
NEARLY_ALL = 0.9  # of a column's cells
_PER_BLOCK = 1_000  # values from each of the first blocks; later ones give fewer
_MOST_VALUES = 1_500
_MOST_LISTS = 200


class Sample:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lists: list[Any] = []  # the cells that are lists
        self.decimal: str | None = None
        self.shown: str | None = None  # the same, unless that is only the default
        self.complete = True  # whether it has every distinct value
        self._found: dict[str, list[Any]] = {}  # the other cells by their text, with their rows
        self._blocks = 0

    def add(self, column: Column) -> None:
        self.reading = column.place.reading
        self._blocks += 1
        most = max(min(_PER_BLOCK, 4 * _PER_BLOCK // self._blocks), 20)
        codes = np.arange(len(column.values)) if column.codes is None else column.codes
        scale = 1.0
        if len(column.values) > max(most, FEW_NUMBERS):
            self.complete, scale = False, len(codes) / most
            codes = np.random.default_rng(0).choice(codes, most, replace=False)
        counts, lists = np.bincount(codes), []
        for position in counts.nonzero()[0].tolist():
            cell = column.raw(position)
            if isinstance(cell, SEQUENCES):
                lists += [cell] * bool(len(cell))
            elif isinstance(cell, dict):
                problem = column.error(position, "is a dict")
                raise TypeError(
                    f"{problem}; a cell must be a string, a number, a date or a list. Flatten the "
                    "column, or give it the kind 'ignore'"
                )
            elif (text := text_of(cell)) not in MISSING_WORDS:
                self._found.setdefault(text, [cell, 0.0])[1] += scale * counts[position]
        self.lists += thinned(lists, _MOST_LISTS // self._blocks + 1)

    @property
    def empty(self) -> bool:
        return not (self._found or self.lists)

    @cached_property
    def texts(self) -> list[str]:
        """Distinct values that are present."""
        return thinned(sorted(self._found), _MOST_VALUES)

    @cached_property
    def cells(self) -> list[Any]:
        return [self._found[text][0] for text in self.texts]

    @cached_property
    def rows(self) -> np.ndarray:
        """About how many rows each stands for."""
        return np.array([self._found[text][1] for text in self.texts])

    def share(self, flags: Iterable[Any]) -> float:
        return float(self.rows[np.fromiter(flags, bool)].sum() / self.rows.sum())

    @cached_property
    def marked(self) -> list[str]:
        return [text for text in self.texts if "." in text or "," in text]

    @property
    def in_doubt(self) -> bool:
        """1.234 among small whole numbers is seldom a fraction, unless commas part the cells."""
        if self.reading.separator in (None, ",") or not all(map(may_be_thousands, self.marked)):
            return False
        whole = [len(digits) for text in self.texts if (digits := text.lstrip("-")).isdecimal()]
        return len(whole) > 2 and max(whole) <= 3


def thinned(items: list[Any], most: int) -> list[Any]:
    return items[:: (len(items) - 1) // most + 1] if items else items


def samples_of(
    blocks: Iterable[Block], ignored: Container[str] = ()
) -> tuple[dict[str, Sample], dict[str, Sample]]:
    """One for each column, and one for each role.

    A column's decimal mark is the stated one, or its own, or the one that the others agree on.
    """
    columns: dict[str, Sample] = {}
    roles: dict[str, Sample] = {}
    for block in blocks:
        for name, column in block.columns.items():
            if name not in ignored:
                columns.setdefault(name, Sample(name)).add(column)
        for role, column in block.roles.items():
            roles.setdefault(role, Sample(column.name)).add(column)
    samples = [*columns.values(), *roles.values()]
    marks = {sample: decimal_mark(sample.texts) for sample in samples if sample.marked}
    shown = set(marks.values()) - {None}
    usual = shown.pop() if len(shown) == 1 else None
    for sample in samples:
        commas = [text for text in sample.marked if "," in text]
        mixed = commas and decimal_mark(commas)  # and yet the column shows no mark
        sample.shown = sample.reading.decimal or marks.get(sample) or (None if mixed else usual)
        plain = sample.marked and not commas and not sample.in_doubt
        sample.decimal = sample.shown or ("." if plain else None)
    return columns, roles
