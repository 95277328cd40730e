"""Cells as text, which is exact: only spaces around it and Unicode's NFC make no difference."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from iofm_ext.data.read.blocks import Column
from iofm_ext.data.spelling import SEQUENCES, Key, meaning

FEW_CELLS = 8  # too few to be worth handling in bulk


def text_of(cell: Any) -> str:
    """A cell as a CSV file would hold it, but with 7.0 as 7. A null is the empty text."""
    if isinstance(cell, str):
        return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell.strip())
    if isinstance(cell, (int, np.bool_, Decimal)):
        return str(cell)
    if cell is None:
        return ""
    if isinstance(cell, bytes):
        return text_of(cell.decode(errors="backslashreplace"))
    if isinstance(cell, SEQUENCES):
        return "|".join(map(text_of, cell))
    key = meaning(cell)
    single = type(key) is float and abs(key) < 2**24 and float(np.float32(key)) == key
    return str(np.float32(key)) if single else str(key)


def made_of(cells: Sequence[Any], letters: bytes) -> bool:
    """Whether all cells are text of only these ASCII letters."""
    with suppress(TypeError, UnicodeError):
        return not "".join(cells).encode("ascii").translate(None, letters)
    return False


@dataclass(frozen=True)
class Text:
    """The base of the formats whose cells are single values, each with a key."""

    decimal: str | None = None  # of the numbers among them
    _KEY_LETTERS = bytes(range(33, 127))  # text of only these is its own key

    def key(self, cell: Any, decimal: str | None) -> Key:
        """What tells this value from others."""
        return text_of(cell)

    def keys(self, column: Column) -> Sequence[Key]:
        cells = column.cells
        if len(cells) > FEW_CELLS and made_of(cells, self._KEY_LETTERS):
            return cells
        key, decimal = self.key, self.mark(column)
        return [key(cell, decimal) for cell in cells]

    def mark(self, column: Column) -> str | None:
        """The decimal mark: that of training, unless the user states one for this input."""
        return column.place.reading.decimal or self.decimal

    def order(self, key: Key) -> str:
        """What sorts values that are equally frequent."""
        return str(key)
