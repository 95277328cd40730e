"""What the encoder asks of a source of rows, and how that is matched to a table's columns."""

import functools
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from iofm_ext.data.limits import check_columns
from iofm_ext.data.read.blocks import FEW_ROWS, Block, Cells, Column, Place
from iofm_ext.data.settings import Reading

_LABEL_NAMES = ("label", "click", "clicked", "target", "y")


@dataclass(frozen=True)
class Request:
    """The columns to read."""

    columns: Sequence[str] | None = None  # None: all of them
    roles: dict[str, str | None] = field(default_factory=dict)  # a label of None is looked for
    optional: frozenset[str] = frozenset()  # roles that the source may lack
    partial: bool = False  # whether it may lack columns too
    gappy: Sequence[str] = ()  # columns whose cells were often missing in training
    layouts: Sequence[Sequence[str]] = ()  # possible names for columns that have only positions
    named: bool = False  # whether a file must have a header
    kept: Sequence[str] = ()  # columns of a file to hand over as they were written
    entries: bool = False  # whether an array is wanted as a sparse matrix
    heads: bool = False  # whether the first block of each file will do
    glance: bool = False  # whether a few rows will, from `Source.glance`

    @property
    def names(self) -> set[str | None]:
        return {*(self.columns or ()), *self.roles.values(), *self.kept}

    def block_rows(self, width: int) -> int:
        """The rows in a block: enough that values repeat, few enough that memory stays small."""
        return FEW_ROWS if self.glance else min(2**17, max(2**23 // max(width, 1), 2**8))


class Source(ABC):
    """Raw rows that can be read any number of times, a block at a time and always in order."""

    @abstractmethod
    def blocks(self, request: Request) -> Iterator[Block]: ...

    @abstractmethod
    def estimate_rows(self) -> int:
        """Roughly how many rows there are, without reading them all."""

    def glance(self) -> Block | None:
        """The first few rows, if they come from a file."""
        return None


def ahead[Item](items: Generator[Item]) -> Iterator[Item]:
    """A thread makes the next item while the caller works on this one."""
    with closing(items), ThreadPoolExecutor(1) as maker:
        coming = maker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = maker.submit(next, items, None)
            yield item


def positional_names(count: int, request: Request) -> list[str]:
    for layout in request.layouts:
        if len(layout) == count:
            return list(layout)
    if request.layouts and not request.partial:
        raise ValueError(
            f"the data has {count} unnamed columns, but the model expects "
            f"{' or '.join(sorted({str(len(layout)) for layout in request.layouts}))}"
        )
    return [f"column{position}" for position in range(count)]


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    """A column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


# A number of rows, their cells by position, and the same in Arrow where a file gives them types.
Batch = tuple[int, dict[int, Cells], Mapping[int, Any]]
Reader = Callable[[list[int]], Iterator[Batch]]  # of a table's columns at some positions


class Header:
    """A table's column names. A name matches exactly or, failing that, by its plain form."""

    def __init__(self, names: Sequence[str], origin: str, named: bool = True) -> None:
        check_columns(len(names), origin)
        self.names, self.origin, self.named = names, origin, named
        self._positions = {name: position for position, name in enumerate(names)}

    def find(self, name: str, taken: Sequence[str] = ()) -> int | None:
        """The position of a column. Those called one of `taken` stand for no other name."""
        if len(self._positions) == len(self.names) and name in self._positions:
            return self._positions[name]
        plain = plain_name(name)
        found = [n for n, other in enumerate(self.names) if other == name] or [
            n
            for n, other in enumerate(self.names)
            if plain_name(other) == plain and other not in taken
        ]
        if len(found) > 1:
            raise ValueError(f"{self.origin} has more than one column called {name!r}")
        return found[0] if found else None

    def position(self, name: str, purpose: str) -> int:
        """The position of a column that the user gave by name or by number."""
        found = self.find(name)
        if found is None and name.isdecimal() and int(name) < len(self.names):
            found = int(name)
        if found is None:
            raise ValueError(
                f"{self.origin} has no column {name!r} for the {purpose}; {self._list}"
            )
        return found

    @property
    def _list(self) -> str:
        shown = ", ".join(repr(name[:40]) for name in self.names[:12])
        return f"its columns are {shown}{', ...' * (len(self.names) > 12)}"

    def _select(self, request: Request) -> tuple[dict[str, int], dict[str, int]]:
        """The positions of the requested columns by name, and of the requested roles."""
        roles = {}
        for role, name in request.roles.items():
            if name is None:
                roles[role] = self._label_position(request)
            elif role not in request.optional or self.find(name) is not None:
                roles[role] = self.position(name, role)

        wanted = request.columns
        if wanted is None:
            reserved = (roles.get("label"), roles.get("weight"))
            wanted = [name for n, name in enumerate(self.names) if n not in reserved and name]
        columns = {name: n for name in wanted if (n := self.find(name, wanted)) is not None}
        if len(columns) < len(set(wanted)) and not request.partial:
            missing = ", ".join(repr(name) for name in wanted if name not in columns)
            raise ValueError(f"{self.origin} has no column {missing}; {self._list}")
        return columns, roles

    def blocks(self, request: Request, read: Reader, reading: Reading) -> Iterator[Block]:
        """What is requested of the table that has this header."""
        names, first_row = self.names, 0
        columns, roles = self._select(request)
        kept = {name: self.position(name, "output") for name in request.kept}
        used = sorted({*columns.values(), *roles.values(), *kept.values()})
        for size, cells, typed in read(used):
            place = Place(self.origin, first_row, None, reading)
            block = Block(size, place, layout=names, named=self.named)
            block.columns = {k: Column(names[n], *cells[n], place) for k, n in columns.items()}
            for role, n in roles.items():
                block.roles[role] = Column(names[n], *cells[n], place)
                block.role_names[role] = names[n]
            for name, n in kept.items():
                block.kept[name] = typed[n] if n in typed else _array(*cells[n])
            yield block
            first_row += size

    def _label_position(self, request: Request) -> int:
        unused = [n for n, name in enumerate(self.names) if name not in (request.columns or ())]
        if not self.named and unused:
            return unused[0]
        likely = [n for n in unused if plain_name(self.names[n]) in _LABEL_NAMES]
        if len(likely) != 1:
            raise ValueError(f"say which column of {self.origin} is the label; {self._list}")
        return likely[0]


def _array(values: Any, codes: Any) -> Any:
    import pyarrow as pa

    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError):  # JSON may mix types
        array = pa.array([None if value is None else str(value) for value in values])
    return array if codes is None else array.take(codes)
