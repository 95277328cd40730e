"""Cells as numbers, with the decimal mark that training showed."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from iofm_ext.data.cells.text import FEW_CELLS, Text, text_of
from iofm_ext.data.read.blocks import Column
from iofm_ext.data.spelling import (
    AMBIGUOUS,
    INFINITIES,
    MISSING,
    MISSING_WORDS,
    Key,
    marks_of,
    meaning,
    normalised,
    readings_of,
    rounded,
)

_DIGITS = b"-0123456789"
_WHOLE = re.compile(r"(\d+)(?:\.0+)?")
_MARKS = {".": "point", ",": "comma"}


@dataclass(frozen=True)
class Number(Text):
    """Numbers, and words among them. As codes they keep their spelling, but NA is missing."""

    whole: bool = False  # then 7.0 is 7, and 1,234 is 1234
    _KEY_LETTERS = _DIGITS

    def key(self, cell: Any, decimal: str | None) -> Key:
        text = text_of(cell)
        if text in MISSING_WORDS:
            return MISSING
        if self.whole and not text.isalnum() and isinstance(cell, str):
            readings = readings_of(digits := text.removeprefix("-"))
            plain = {readings[decimal]} if decimal in readings else set(readings.values())
            if len(plain) == 1 and (whole := _WHOLE.fullmatch(plain.pop())):
                return text.removesuffix(digits) + whole[1]
        return text

    def order(self, key: Key) -> str:
        return str(meaning(key, self.decimal))

    def numbers(self, column: Column, exact: bool = False) -> np.ndarray:
        """Each value as float64, NaN if it is missing or a word. Infinity is an error.

        Unless `exact`, fractions are rounded so that a float32 column matches its text.
        """
        values, decimal = column.values, self.mark(column)
        if len(values) <= FEW_CELLS and not isinstance(values, np.ndarray):
            return np.array([self._number(column, n, exact) for n in range(len(values))])
        if isinstance(values, np.ndarray) and values.ndim == 1:
            numbers = values.astype(np.float64)
        else:
            letters = f" {_DIGITS.decode()}{'.' * (decimal == '.')}"
            numbers = np.array([_plain_number(cell, letters) for cell in values])
        numbers = numbers if exact else rounded(numbers)
        for position in np.flatnonzero(np.isinf(numbers)).tolist():
            numbers[position] = self._number(column, position, exact)
        return numbers

    def _number(self, column: Column, position: int, exact: bool) -> float:
        cell = column.values[position]
        key = (meaning if exact else normalised)(cell, self.mark(column))
        if key in INFINITIES:
            raise column.error(position, "is infinite")
        marked = isinstance(cell, str) and ("." in cell or "," in cell)
        if marked and (problem := self._misfit(cell.strip(), key, column)):
            raise column.error(position, problem)
        return math.nan if isinstance(key, str) else float(key)

    def required(
        self, column: Column, allow_missing: bool = False, exact: bool = True
    ) -> np.ndarray:
        """`numbers`, where a word is an error too."""
        numbers = self.numbers(column, exact)
        for position in np.flatnonzero(np.isnan(numbers)).tolist():
            missing = meaning(column.values[position]) == MISSING
            if not (missing and allow_missing):
                raise column.error(position, None if missing else "is not a number")
        return numbers

    def _misfit(self, text: str, key: Key, column: Column) -> str | None:
        """Why text with a point or a comma cannot be read under the column's decimal mark."""
        decimal, separator = self.mark(column), column.place.reading.separator
        if decimal is not None:
            if (marks := marks_of(text)) and decimal not in marks:
                other = marks.pop() or "."
                return (
                    f"has a decimal {_MARKS[other]}, but this column's numbers have a "
                    f"{_MARKS[decimal]}: if all here are written so, set decimal to {other!r}"
                )
        elif isinstance(key, str) and AMBIGUOUS.fullmatch(key):
            return "may have a decimal comma or a thousands comma: set decimal to ',' or '.'"
        elif self.whole and separator not in (None, ",") and may_be_thousands(text):
            return "may have a decimal point or a thousands point: set decimal to '.' or ','"
        return None


def _plain_number(cell: Any, letters: str) -> float:
    """Infinity for a cell that needs a closer look."""
    try:
        return math.inf if cell.strip(letters) else float(cell)
    except (AttributeError, TypeError, ValueError):
        return math.inf


def may_be_thousands(text: str) -> bool:
    return "." in text and bool(AMBIGUOUS.fullmatch(text.replace(".", ",")))


@dataclass(frozen=True)
class Normalised(Number):
    """Every spelling of a value has one key: for calendar parts, and all columns of format 1."""

    _KEY_LETTERS = b""

    def key(self, cell: Any, decimal: str | None) -> Key:
        return normalised(cell, decimal)

    def _misfit(self, text: str, key: Key, column: Column) -> str | None:
        return None if self.mark(column) else super()._misfit(text, key, column)
