"""Cells that hold several values."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from iofm_ext.data.cells.text import Text
from iofm_ext.data.limits import MAX_CELL_VALUES
from iofm_ext.data.read.blocks import Column, Place, factorised
from iofm_ext.data.spelling import MISSING_WORDS, SEQUENCES

SEPARATORS = "|^\x02;, "  # \x02 is Hive's

_PRINTED = re.compile(r"\[.*\]|\{.*\}|\((?=.*,).*\)|\(\)", re.DOTALL)
_QUOTED = r"'([^']*)'(?!\w)|\"([^\"]*)\""
_BETWEEN_COMMAS = re.compile(rf"{_QUOTED}|([^,\s][^,]*)")
_BETWEEN_SPACES = re.compile(rf"{_QUOTED}|(\S+)")
_ARRAY = re.compile(r"\s*['\"].*|[-+.\de\s]*", re.DOTALL)  # as NumPy prints one, without commas
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


def items_of(cell: Any, separator: str) -> list[Any]:
    """A cell's values. Text is split no further than it takes to see that it has too many."""
    if isinstance(cell, SEQUENCES):
        return cell.tolist() if isinstance(cell, np.ndarray) else list(cell)
    if isinstance(cell, str) and _PRINTED.fullmatch(cell):
        return _printed_items(cell[1:-1])
    if isinstance(cell, str) and cell.strip() not in MISSING_WORDS:
        return [] if cell == "set()" else cell.split(separator, MAX_CELL_VALUES)
    return [cell]


def _printed_items(text: str) -> list[str]:
    """The items of a list, tuple, set or array as Python prints it, without its brackets."""
    text = _SCALAR.sub(r"\1", text)
    spaced = "," not in re.sub(_QUOTED, "", text) and _ARRAY.fullmatch(text)
    found = (_BETWEEN_SPACES if spaced else _BETWEEN_COMMAS).finditer(text)
    return [item[item.lastindex or 0].strip() for item in islice(found, MAX_CELL_VALUES + 1)]


@dataclass(frozen=True)
class Items:
    """Lists, and text that joins or prints one."""

    separator: str
    item: Text

    def most_items(self, column: Column) -> int:
        """The length of the longest cell, or a little more; quicker than splitting them all."""

        def count(cell: Any) -> int:
            if isinstance(cell, str) and not _PRINTED.match(cell):
                return cell.count(self.separator) + 1
            return len(cell if isinstance(cell, SEQUENCES) else items_of(cell, self.separator))

        return min(max(map(count, column.values), default=1), MAX_CELL_VALUES)

    def split(self, column: Column) -> tuple[Column, np.ndarray]:
        """A column of the items of all values, one value after another, and each value's length."""
        items: list[Any] = []
        lengths = np.empty(len(column.values), np.int64)
        for position, cell in enumerate(column.values):
            found = items_of(cell, self.separator)
            if len(found) > MAX_CELL_VALUES:
                problem = f"has more than {MAX_CELL_VALUES:,} values, which is the limit for a cell"
                raise column.error(position, problem)
            items += found
            lengths[position] = len(found)
        return Column(column.name, *factorised(items), Place(column.place.origin)), lengths
