"""Sizes past which input is refused, before anything large is allocated."""

MAX_FIELDS = 1_024
MAX_COLUMNS = 4_096  # of a table, those that are not used included
MAX_CELL_VALUES = 1_024  # in one cell of a multi-valued column
MAX_VECTOR_LENGTH = 4_096
MAX_ROW_FEATURES = 16_384  # on one libFM or libffm line
MAX_INDEX = 2**32 - 1  # of a libFM or libffm feature
MAX_PADDED_SLOTS = 2**28  # of rows that must be in memory together, and are mostly padding
MAX_LINE_BYTES = 2**22


def check_columns(count: int, origin: str) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(f"{origin} has {count:,} columns; the limit is {MAX_COLUMNS:,}")


def check_fields(count: int) -> None:
    if count > MAX_FIELDS:
        raise ValueError(f"the data has {count:,} fields; the limit is {MAX_FIELDS:,}")
