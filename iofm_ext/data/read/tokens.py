"""Delimited text as cells, by Arrow's tokeniser."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

_SELDOM_QUOTED = ("\t", "\x01", "::")  # a quote is often just a character: "Weird Al" Yankovic
_STAND_IN = "\x1f"  # for a separator that is more than the one byte that Arrow takes


class Tokens(NamedTuple):
    table: pa.Table  # the rows of the width that was asked for
    others: list[csv.InvalidRow]  # the rest, numbered from 1 among all rows
    unfinished: str  # the last row, if the text ends within its quotes


@dataclass
class Dialect:
    separator: str
    quoted: bool = True  # whether quotes hide separators and line ends
    leftover: str = ""  # the quotes that may still surround a cell

    @classmethod
    def of(cls, separator: str, head: str) -> Dialect:
        """Where quoting is unusual, it is assumed only if it makes the rows more even."""
        if separator not in _SELDOM_QUOTED:
            return cls(separator)
        plain = cls(separator, False, '"')
        if '"' not in head:
            return plain

        def uneven(dialect: Dialect) -> int:
            widths = Counter(dialect.widths(head))
            return widths.total() - max(widths.values(), default=0)

        return min(plain, plain.with_quotes(), key=uneven)

    def with_quotes(self) -> Dialect:
        return replace(self, quoted=True, leftover=self.leftover.replace('"', ""))

    def split(self, text: str, width: int, empty_lines: bool = False) -> Tokens:
        """Whole lines as columns of text. With `empty_lines`, each of those is a row of nulls."""
        mark = self.separator
        if len(mark.encode()) > 1:
            text, mark = text.replace(mark, _STAND_IN), _STAND_IN
        quoted = self.quoted and '"' in text
        if quoted and mark != " ":  # Arrow sees no quote after a space
            text = re.sub(rf'{re.escape(mark)} +"(?!")', lambda _: f'{mark}"', text)
        # A last line that is too wide comes back as text, with any row that left a quote open.
        end = '-"' + mark * (width + 1)
        data = (text + end).encode()
        names, others = list(map(str, range(width))), []

        def set_aside(row: csv.InvalidRow) -> str:
            others.append(row)
            return "skip"

        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=mark,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                ignore_empty_lines=not empty_lines,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=empty_lines,
                quoted_strings_can_be_null=False,
            ),
        )
        if quoted and mark != self.separator:
            restored = [pc.replace_substring(c, mark, self.separator) for c in table.columns]
            table = pa.table(restored, names)
        return Tokens(table, others[:-1], others[-1].text.removesuffix(end))

    def widths(self, text: str) -> list[int]:
        """The number of cells in each row."""
        table, others, _ = self.split(text, 1)
        widths = [1] * (len(table) + len(others))
        for row in others:
            widths[row.number - 1] = row.actual_columns
        return widths

    def end_of(self, rows: int, text: str) -> int:
        """Where the first rows end. One may take several lines, and an empty line is none."""
        ends = (line.end() for line in re.finditer("^|\n", text))
        return next(end for end in ends if len(self.widths(text[:end])) == rows)

    def rows(self, text: str) -> list[list[str]]:
        """The trimmed cells of a little text, whose rows may differ in width."""
        widths = self.widths(text)
        by_width = {
            width: zip(*self.split(text, width).table.to_pydict().values(), strict=True)
            for width in set(widths)
        }
        return [[unquoted(c, self.leftover).strip() for c in next(by_width[w])] for w in widths]


def unquoted(cell: str, marks: str) -> str:
    """A cell without the quotes around it, if it has no other quotes but doubled ones."""
    text = cell.strip()
    mark, inner = text[:1], text[1:-1]
    if (
        len(text) < 2
        or mark not in marks
        or text[-1] != mark
        or mark in inner.replace(2 * mark, "")
    ):
        return cell
    return inner.replace(2 * mark, mark)
