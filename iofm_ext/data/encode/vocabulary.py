"""The ids of one field, and the counts that they are chosen from."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import compress, count, filterfalse, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from iofm_ext.data.cells.numbers import Normalised, Number
from iofm_ext.data.cells.text import Text
from iofm_ext.data.encode.features import UNKNOWN, UNKNOWN_NAME
from iofm_ext.data.read.blocks import Column, Place
from iofm_ext.data.rows import ABSENT
from iofm_ext.data.spelling import MISSING, MISSING_WORDS, Key, all_normalised, has_digit, loose_key

if TYPE_CHECKING:
    from iofm_ext.graph import CellGraph, Value

FEW_VALUES = 256  # so few are words, where case means nothing, rather than ids, where it may
_EXACT_BELOW = 2**53  # as a double
_TRUTHS = [
    case(word) for word in ("yes", "no", "true", "false") for case in (str, str.title, str.upper)
]


class Counts:
    """How often each key occurs. Past twice `capacity` keys, the rarest are forgotten."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.of: dict[Key, int] = {}
        self.overflowed = False

    def add(self, keys: Sequence[Key], counts: np.ndarray) -> None:
        tally, amounts = self.of, counts.astype(np.int64)
        if not amounts.all():
            keys, amounts = list(compress(keys, amounts.tolist())), amounts[amounts > 0]
        # tally[key] += amount, with the loop in C. It is lazy, so a key may come more than once.
        sums = map(operator.add, map(tally.get, keys, repeat(0)), amounts.tolist())
        tally.update(zip(keys, sums, strict=True))
        if len(tally) > 2 * self._capacity:
            self.of = {key: tally[key] for key in self.frequent(2)[: self._capacity]}
            self.overflowed = True

    def frequent(self, min_count: int, order: Callable[[Key], str] = str) -> list[Key]:
        """The keys that occur `min_count` times or more, most frequent first."""
        counts = np.fromiter(self.of.values(), np.int64, len(self.of))
        keys = list(compress(self.of, (counts >= min_count).tolist()))
        keys.sort(key=str)  # ties must not depend on the order in which a reader lists values
        keys.sort(key=order)
        keys.sort(key=self.of.__getitem__, reverse=True)
        return keys


@dataclass
class Vocabulary:
    """A field's ids in order: unknown, the bins or the hash buckets, then one for each of `values`.

    Values come last so that the vocabulary can grow without moving an id; only one that fills up
    as it grows gets its buckets after them. A value that training never saw takes the id of a
    known one that says the same, if there is exactly one.
    """

    format: Text
    values: list[Key] = field(default_factory=list)
    edges: list[float] | None = None  # between the bins, for numbers that are not among the values
    buckets: int = 0
    twins: list[Key] = field(default_factory=list)  # seen too seldom, but say what a value says
    lenient: bool = True
    spelt: dict[str, str] = field(default_factory=dict)  # how to show normalised values
    buckets_last: bool = False

    @property
    def first_value(self) -> int:
        bins = 0 if self.edges is None else len(self.edges) + 1
        return 1 + bins + self.buckets * (not self.buckets_last)

    @property
    def first_bucket(self) -> int:
        return self.size - self.buckets if self.buckets_last else 1

    @property
    def size(self) -> int:
        return self.first_value + len(self.values) + self.buckets * self.buckets_last

    @cached_property
    def _ids(self) -> dict[Key, int]:
        return dict(zip(self.values, count(self.first_value)))

    @property
    def missing_id(self) -> int:
        return self._ids.get(MISSING, ABSENT)

    @cached_property
    def bounds(self) -> np.ndarray:
        """The lower end of each bin."""
        return np.array([-np.inf, *(self.edges or ())])

    def _senses(self, cells: Sequence[Any], decimal: str | None) -> Iterable[Key]:
        keys = all_normalised(cells, decimal)
        return map(loose_key, keys) if len(self.values) <= FEW_VALUES else keys

    @cached_property
    def _by_sense(self) -> dict[Key, int]:
        """UNKNOWN where several values that training saw say the same."""
        found: dict[Key, int] = {}
        keys = self.values + self.twins if self.lenient else []
        for id, sense in enumerate(self._senses(keys, self.format.decimal), self.first_value):
            found[sense] = UNKNOWN if sense in found else id
        if self.lenient and not self.buckets:
            found.setdefault(MISSING, ABSENT)
        return found

    def _alike(self, cells: Sequence[Any], decimal: str | None) -> list[int]:
        """For each cell, the id of the one value that says the same, or UNKNOWN."""
        return list(map(self._by_sense.get, self._senses(cells, decimal), repeat(UNKNOWN)))

    def grow(
        self, counts: Counts, min_count: int, capacity: int, gaps: bool = True, exact: bool = False
    ) -> bool:
        """Append the frequent keys that find no id yet. Returns whether all of them fitted.

        Unless `gaps`, a missing value gets none. If `exact`, two spellings that both occur are two.
        """
        known, decimal = self._ids, self.format.decimal
        others = [key for key in counts.of if key not in known] if known else list(counts.of)
        new = counts.frequent(min_count, self.format.order)
        if known:  # what finds an id already is a known value in another spelling
            lost = {UNKNOWN, ABSENT, *map(known.get, counts.of if exact else ())}
            others = list(compress(others, map(lost.__contains__, self._alike(others, decimal))))
            new = list(filter(set(others).__contains__, new))
        new = [key for key in new if gaps or key != MISSING]
        room = max(capacity - len(self.values), 0)
        self.values += new[:room]
        added, twins, self.twins = set(new[:room]), set(self.twins), []
        self._forget()
        rare = list(filterfalse(added.__contains__, others))
        twins.update(
            key for key, id in zip(rare, self._alike(rare, decimal), strict=True) if id > 0
        )
        self.twins = sorted(twins - added, key=str)
        self._forget()
        return len(new) <= room

    def _forget(self) -> None:
        for derived in ("_ids", "_by_sense"):
            self.__dict__.pop(derived, None)

    def ids(self, column: Column) -> np.ndarray:
        """The id of each of a column's values. Numbers that need a bin are left UNKNOWN."""
        if len(column.values) == 1:  # one row's score should take little more than this
            key = self.format.key(column.values[0], self.format.mark(column))
            if id := self._ids.get(key):
                return np.array([id], np.int32)
        keys = self.format.keys(column)
        ids = list(map(self._ids.get, keys, repeat(UNKNOWN)))
        if UNKNOWN in ids:
            cells, buckets, first = column.cells, self.buckets, self.first_bucket
            rest = [position for position, id in enumerate(ids) if not id]
            alike = self._alike([cells[position] for position in rest], self.format.mark(column))
            for position, id in zip(rest, alike, strict=True):
                if id:
                    ids[position] = id
                elif (key := keys[position]) == MISSING:
                    ids[position] = ABSENT
                elif buckets:
                    ids[position] = first + zlib.crc32(str(key).encode(errors="replace")) % buckets
        return np.array(ids, np.int32)

    def _by_number(self) -> dict[Key, int]:
        """The ids that numbers find, however they are spelt."""
        return {
            key: id
            for key, id in (self._by_sense | self._ids).items()
            if not isinstance(key, str) and id > 0 and abs(key) < _EXACT_BELOW
        }

    def graph_input(self, graph: CellGraph, name: str, width: str | None = None) -> Value:
        """Numbers, if a double tells every id; else text."""
        if not isinstance(self.format, Number):
            return graph.input(name, object, "text", width)
        told = {*self._by_number().values(), self.missing_id}.issuperset(self._ids.values())
        if told and not self.buckets and all(map(has_digit, filter(None, self.spelt.values()))):
            return graph.input(name, np.float64, "number", width)
        return graph.input(name, object, "number or word", width)

    def emit(self, graph: CellGraph, cells: Value, binned: bool = False) -> Value:
        """`ids` as a graph, and if `binned` the bins too. Text is spelt as it was in training."""
        words = [*self.values, *self.twins, *self.spelt.values()] if cells.is_text else []
        texts = list(dict.fromkeys(map(str, [MISSING, *words, *sorted(MISSING_WORDS), *_TRUTHS])))
        found = dict(zip(texts, self.ids(Column("", texts, None, Place(""))).tolist(), strict=True))
        edges = self.edges if binned else None
        if not cells.is_text:
            if self.buckets:
                raise NotImplementedError("its parts are hashed")
            return graph.number_ids(cells, self._by_number(), edges, found[MISSING])
        if isinstance(self.format, Number) and self.format.whole:
            cells = graph.without_point_zero(cells)
        ids = graph.lookup(cells, found, UNKNOWN)
        if isinstance(self.format, Number):
            numbers = graph.parsed(cells)
            by_number = graph.number_ids(numbers, self._by_number(), edges, UNKNOWN)
            ids = ids.unless(ids.equals(UNKNOWN), by_number)
        if not self.buckets:
            return ids
        new = ids.equals(UNKNOWN)
        if isinstance(self.format, Normalised):  # which hashes a number as Python prints it
            if any(isinstance(key, float) for key in self.values):
                raise NotImplementedError("it hashes fractions as Python prints them")
            whole = numbers.equals(numbers // 1) & (numbers.op("Abs") < _EXACT_BELOW)
            graph.refuse(new & ~(whole | numbers.op("IsNaN") | cells.matches(r"-?[1-9]\d*")))
            cells = cells.unless(whole, numbers.where(whole, 0).to(np.int64).to(object))
        return ids.unless(new, graph.bucket(cells, new, self.buckets) + self.first_bucket)

    def name(self, id: int) -> str:
        if 0 <= id - self.first_bucket < self.buckets:
            return f"(bucket {id - self.first_bucket})"
        if id >= self.first_value:
            key = self.values[id - self.first_value]
            text = f"{key:.7g}" if isinstance(key, float) else str(key) or "(missing)"
            return self.spelt.get(str(key), text)
        if id == UNKNOWN or self.edges is None:
            return UNKNOWN_NAME
        bounds = [f"{edge:.7g}" if edge % 1 else f"{edge:.15g}" for edge in self.edges]
        if id == 1:
            return f"< {bounds[0]}" if bounds else "(any number)"
        return f"[{bounds[id - 2]}, {bounds[id - 1]})" if id <= len(bounds) else f">= {bounds[-1]}"

    def describe(self) -> dict[str, Any]:
        return {
            "values": self.values,
            "first_value_id": self.first_value,
            "edges": self.edges,
            "buckets": self.buckets,
            "first_bucket_id": self.first_bucket,
            "twins": self.twins,
            "lenient": self.lenient,
        }

    def state(self) -> dict[str, Any]:
        """All but the format, which is its column's."""
        return {item.name: getattr(self, item.name) for item in fields(self)[1:]}
