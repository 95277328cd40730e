"""The layout of a CSV or TSV file, from its first lines: where the table starts, and its names."""

from collections import Counter
from dataclasses import dataclass

from iofm_ext.data.limits import check_columns
from iofm_ext.data.read.source import Header, Request, plain_name, positional_names
from iofm_ext.data.read.tokens import Dialect, unquoted
from iofm_ext.data.settings import Reading
from iofm_ext.data.spelling import MISSING, is_number, meaning

_SEPARATORS = ("\x01", "\t", ";", ",", "::", "|")
_HEAD_ROWS = 500
_MOST_TITLE_ROWS = 30


@dataclass
class Layout:
    dialect: Dialect
    start: int  # the characters before the data, those of the header included
    header: Header  # with a name for each cell of a row


def find_layout(head: str, path: str, reading: Reading, request: Request) -> Layout:
    head = "\n".join(head.split("\n", _HEAD_ROWS)[:_HEAD_ROWS]) + "\n"
    dialect = Dialect.of(reading.separator or _separator(head), head)
    check_columns(max(dialect.widths(head), default=0), path)
    rows = dialect.rows(head)
    if not any(map(any, rows)):
        raise ValueError(
            f"{path} is empty" if not head.count('"') % 2 else f"{path}: a quote is not closed"
        )
    skip, width, names = _find_table(rows, path, reading, request)
    start = dialect.end_of(skip, head)
    if names is None:
        expected = {len(layout) for layout in request.layouts}
        filled = any(row[-1] for row in rows[skip:] if len(row) == width)
        closed = width not in expected and width - 1 in expected and not filled
        names = positional_names(width - closed, request) + [""] * closed
        return Layout(dialect, start, Header(names, path, named=False))
    if all(unquoted(name, "'") != name for name in names if name):
        names, dialect.leftover = [unquoted(name, "'") for name in names], dialect.leftover + "'"
    return Layout(dialect, start, Header(names, path))


def _separator(head: str) -> str:
    """The one that gives the most rows the same number of cells."""

    def agreement(separator: str) -> float:
        widths = Dialect.of(separator, head).widths(head)[:100]
        wide = Counter(width for width in widths if width > 1)
        return max(wide.values(), default=0) / max(len(widths), 1)

    shares = {separator: agreement(separator) for separator in _SEPARATORS if separator in head}
    best = max(shares, key=shares.__getitem__, default=",")
    return " " if shares.get(best, 0) < 0.5 and agreement(" ") == 1 else best


def _is_number(cell: str) -> bool:
    return is_number(meaning(cell))


def _is_word(cell: str) -> bool:
    return not _is_number(cell) and meaning(cell) != MISSING


def _find_table(
    rows: list[list[str]], path: str, reading: Reading, request: Request
) -> tuple[int, int, list[str] | None]:
    """The rows before the data, the cells in a row, and the names if there is a header."""
    header = None if reading.header is False else _header_by_name(rows, request)
    body = [row for row in rows[0 if header is None else header + 1 :] if any(row)]
    lengths = Counter(map(len, reversed(body)))  # a tie goes to the later rows, not to a title
    width = lengths.most_common(1)[0][0] if body else len(rows[header or 0])
    full = [row for row in body if len(row) == width]
    numeric = [n for n, cells in enumerate(zip(*full[-50:], strict=True)) if _are_numbers(cells)]

    if header is None:
        start = _first_table_row(rows, width, numeric)
        known = reading.header if reading.header is not None else request.named or None
        if known is None and request.layouts and not numeric:
            known = False  # nothing to judge by, but the training file had no header
        if not (_is_header(rows[start], full, numeric) if known is None else known):
            return start, width, None
        header = start
    data = [row for row in rows[header + 1 :] if any(row)]
    if len(data) > 2 and len(numeric) > 1 and len(data[0]) == width:
        cells = [data[0][n] for n in numeric]
        if not any(map(_is_number, cells)) and sum(map(_is_word, cells)) > 1:
            raise ValueError(
                f"{path}: the row below the header has words, such as {max(cells)!r}, where the "
                "others have numbers. If it holds units or more names, remove it"
            )
    names = _fitted_names(rows[header], data, width, path)
    return header + 1, len(names), names


def _are_numbers(cells: tuple[str, ...]) -> bool:
    numbers = sum(map(_is_number, cells))
    return numbers > 0 and numbers >= sum(map(_is_word, cells))


def _header_by_name(rows: list[list[str]], request: Request) -> int | None:
    """The first row with the most of the names that are asked for."""
    asked = (*(request.columns or ()), *filter(None, request.roles.values()))
    names = {plain_name(name) for name in asked if not name.isdecimal()}
    found = [len(names.intersection(map(plain_name, row))) for row in rows[:_MOST_TITLE_ROWS]]
    # A title such as "click" may match as well as the header does; the header is longer.
    best = max(range(len(found)), key=lambda n: (found[n], len(set(rows[n]) - {""}) > 1, -n))
    return best if found[best] else None


def _first_table_row(rows: list[list[str]], width: int, numeric: list[int]) -> int:
    """Skips titles and notes: rows that are mostly empty, and begin with a word."""
    for number, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        filled = sum(map(bool, row))
        has_data = len(row) == width and any(_is_number(row[n]) for n in numeric)
        if filled and (has_data or _is_number(row[0]) or filled > min(width / 2, width - 1)):
            return number
    return next(number for number, row in enumerate(rows) if any(row))


def _is_header(row: list[str], body: list[list[str]], numeric: list[int]) -> bool:
    if len(row) > 2 and row == [str(n) for n in range(len(row))]:
        return True  # as pandas names columns
    cells = [row[n] for n in numeric if n < len(row)]
    if cells:
        return sum(map(_is_word, cells)) > sum(map(_is_number, cells))
    others = [other for other in body if other is not row]
    return not any(
        cell and cell == below for other in others for cell, below in zip(row, other, strict=False)
    )


def _fitted_names(names: list[str], data: list[list[str]], width: int, path: str) -> list[str]:
    """A name for every cell of a row; unnamed columns have "", and are not used."""
    while len(names) > width and not names[-1]:
        names = names[:-1]
    if len(names) < width and not any(cell for row in data for cell in row[len(names) :]):
        return names + [""] * (width - len(names))  # every row ends with a separator
    if len(names) == width - 1:
        return ["", *names]  # row names, as R and pandas write them
    if len(names) != width:
        raise ValueError(f"{path} has {len(names)} names in its header, but {width} cells in a row")
    return names
