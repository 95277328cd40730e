"""CSV and its kin. Every cell is read as text; what it means is for the encoder to say."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iofm_ext.data.limits import MAX_LINE_BYTES
from iofm_ext.data.read.arrow import arrow_cells
from iofm_ext.data.read.blocks import Block, Cells, Place
from iofm_ext.data.read.layout import Layout, find_layout
from iofm_ext.data.read.source import Batch, Request, ahead
from iofm_ext.data.read.table_files import TableFile, regrouped
from iofm_ext.data.read.tokens import unquoted

_HEAD_BYTES = 2**18
_TOTALS = ("total", "totals", "sum", "grand total")


class DelimitedFile(TableFile):
    def blocks(self, request: Request) -> Iterator[Block]:
        layout = find_layout(self._file.head(_HEAD_BYTES), self.path, self._reading, request)
        read = partial(self._read, layout, request)
        return self._blocks(request, layout.header, read, layout.dialect.separator)

    def _read(self, layout: Layout, request: Request, used: list[int]) -> Iterator[Batch]:
        first_row, width = 0, len(layout.header.names)
        tables = self._tables(layout, "label" not in request.roles)
        runs = ((table, table.get_total_buffer_size()) for table in tables)
        for table in ahead(regrouped(runs, request.block_rows(width))):
            place = Place(self.path, first_row)
            cells = {n: arrow_cells(table.column(n)) for n in {0, width - 1, *used}}
            _check_last_row(cells[0], place)
            marks = layout.dialect.leftover
            for n, (values, codes) in cells.items():
                if marks and any(map("".join(values).__contains__, marks)):
                    cells[n] = [unquoted(value, marks) for value in values], codes
            if layout.header.named:
                _check_repeated_header(cells, layout.header.names, place)
            yield len(table), cells, {}
            first_row += len(table)

    def _tables(self, layout: Layout, scoring: bool) -> Iterator[pa.Table]:
        """The rows of data, without blank ones.

        A spreadsheet saves a gap as a row of separators, and pandas a row of missing values. To
        skip the one or to score the other would move all later scores, so scoring stops there.
        """
        dialect, width, place = layout.dialect, len(layout.header.names), Place(self.path)
        done, start, unfinished = 0, layout.start, ""
        gaps: list[int] = []
        for chunk in self._file.chunks():
            text = unfinished + (chunk + "\n" * (chunk[-1:] != "\n"))[start:]
            table, others, unfinished = dialect.split(text, width, empty_lines=width == 1)
            if not dialect.quoted and '"' in text and any(row.text.strip() for row in others):
                dialect = dialect.with_quotes()
                table, others, unfinished = dialect.split(text, width, empty_lines=width == 1)
            blank = _blank(table)
            for before, row in enumerate(others):
                if dialect.separator not in row.text and not row.text.strip():
                    continue
                number = done + int(np.count_nonzero(~blank[: row.number - 1 - before]))
                if row.text.replace(dialect.separator, "").strip():
                    raise ValueError(
                        f"{place.of(number)}: there are "
                        f"{'fewer' if row.actual_columns < width else 'more'} cells than the "
                        f"{width} of the other rows; look for a stray separator or quote"
                    )
                gaps.append(number)
            if blank.any():
                gaps.append(done + int(blank.argmax()))
                table = table.filter(pa.array(~blank))
            if dialect.quoted and '"' in text and text.count("\n") > len(table):
                _check_quotes(table, text, dialect.separator, Place(self.path, done))
            done, start, gaps = done + len(table), 0, sorted(gaps)[:1]
            if scoring and gaps and gaps[0] < done:
                raise _in_doubt(place.of(gaps[0]))
            if len(unfinished) > MAX_LINE_BYTES:
                break
            yield table
        if unfinished:
            raise ValueError(f"{place.of(done)}: a quote is not closed")
        if scoring and gaps and self is not self._peers[-1]:
            raise _in_doubt(place.of(gaps[0]))


def _blank(table: pa.Table) -> np.ndarray:
    """The rows that hold only spaces. In a single column, "" is a missing value and not blank."""
    if table.num_columns == 1:
        return np.array(table[0].is_null().to_pylist(), bool)
    blank = np.ones(len(table), bool)
    for column in table.columns:
        if blank.any():
            lengths = pc.binary_length(pc.utf8_trim_whitespace(column.combine_chunks()))
            blank &= np.from_dlpack(lengths) == 0
    return blank


def _in_doubt(where: str) -> ValueError:
    return ValueError(
        f"{where}: every cell is empty, which may be a gap or a row of missing values. "
        "Remove it or, to have it scored, write NA in one of its cells"
    )


def _check_quotes(table: pa.Table, text: str, separator: str, place: Place) -> None:
    """Two stray quotes make one cell of the rows between them."""
    for column in table.columns:
        rows, start = pc.indices_nonzero(pc.match_substring(column, "\n")), 0
        for row, cell in zip(rows.to_pylist(), column.take(rows).to_pylist(), strict=True):
            # It is not found if it went on after its closing quote.
            start = text.find('"' + cell.rstrip(" ").replace('"', '""'), start)
            if start < 0 or _holds_rows(cell, separator, table.num_columns):
                raise ValueError(
                    f"{place.of(row)}: a quote is not closed, and swallows the next rows"
                )


def _check_repeated_header(cells: dict[int, Cells], names: Sequence[str], place: Place) -> None:
    """Files that were joined end to end have one, and it would be scored as a row."""
    same = np.ones(1, bool)
    for n, (values, codes) in cells.items():
        if names[n] not in values:
            return
        same = same & (codes == list(values).index(names[n]))
    if len(cells) > 1 and same.any() and not all(name.isdecimal() for name in names):
        raise ValueError(f"{place.of(int(same.argmax()))}: this row repeats the header; remove it")


def _check_last_row(first_column: Cells, place: Place) -> None:
    values, codes = first_column
    assert codes is not None
    alone = (codes == codes[-1]).sum() == 1 and len(codes) > 1
    if alone and values[codes[-1]].strip().lower() in _TOTALS:
        raise ValueError(f"{place.of(len(codes) - 1)}: this looks like a row of totals; remove it")


def _holds_rows(cell: str, separator: str, width: int) -> bool:
    """Whether the lines of a cell look like the table's own rows, rather than like prose."""
    counts = [line.count(separator) for line in cell.split("\n")]
    # Such a cell starts in one row and ends in the same column of another, or at the file's end.
    whole = counts[1:-1] or [counts[0] + counts[-1] if width > 2 else -1]
    return len(counts) > 1 and width > 1 and all(count == width - 1 for count in whole[:3])
