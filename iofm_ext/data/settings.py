"""What a user can say about the data. Everything left out is inferred."""

from dataclasses import dataclass, field
from typing import Any

from iofm_ext.options import MONITORS, EncodingOptions

FORMATS = ("csv", "parquet", "jsonl", "libfm")
KINDS = (
    *("category", "hash", "number", "bins", "knots", "value"),
    *("date", "multi", "vector", "ignore"),
)


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(f"{name} must be one of {listed}, not {value!r}")


@dataclass(frozen=True)
class Reading:
    """How the input is written."""

    format: str | None = None  # "csv" takes any separator; "libfm" takes libsvm and libffm too
    separator: str | None = None
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None  # whether 01/02/2024 is in February
    encoding: str | None = None  # of text files; UTF-8 if left out

    def __post_init__(self) -> None:
        _check_choice("format", self.format, (None, *FORMATS))
        _check_choice("decimal", self.decimal, (None, ".", ","))
        if self.separator is not None and len(self.separator) != 1 and self.separator != "::":
            raise ValueError(f"separator must be one character or '::', not {self.separator!r}")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                raise ValueError(f"there is no text encoding {self.encoding!r}") from None


@dataclass(frozen=True)
class EncodeSettings:
    """What the columns mean, and how they become ids."""

    label: str | None = None  # a column's name, or its position from 0
    task: str = "binary"
    positive: Any = None  # the positive class; see `Targets.finish` for the default
    weight: str | None = None
    group: str | None = None
    # name -> one of KINDS, "multi:SEPARATOR", or "history:COLUMN" for a list of that column's ids
    columns: dict[str, str] = field(default_factory=dict)
    min_count: int | None = None  # how often a value must occur to get a row of its own
    max_categories: int = EncodingOptions.max_categories
    hash_buckets: int = EncodingOptions.hash_buckets
    bins: int | None = None
    field_groups: str | None = None  # path of libFM's group file
    classes: list[Any] | None = None  # both, for training rows that may show only one
    time: str | None = None  # the column whose latest rows are held out
    user: str | None = None  # these two, in a log of positives
    item: str | None = None
    single_ids: bool = False  # whether the default `min_count` is 1 in columns of ids

    def __post_init__(self) -> None:
        _check_choice("task", self.task, tuple(MONITORS))
        for name, kind in self.columns.items():
            if not str(kind).startswith(("multi:", "history:")):
                _check_choice(f"the kind of column {name!r}", kind, KINDS)
        for name in ("min_count", "max_categories", "hash_buckets", "bins"):
            value = getattr(self, name)
            if value is not None and not 1 <= value < 2**30:
                raise ValueError(f"{name} must be between 1 and 2^30, not {value}")
