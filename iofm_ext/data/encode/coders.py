"""Coders observe a column's training rows, then turn its cells into ids."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from iofm_ext.data.cells.text import Text
from iofm_ext.data.encode.features import Field
from iofm_ext.data.encode.vocabulary import Counts, Vocabulary
from iofm_ext.data.read.blocks import Column, positions_within
from iofm_ext.data.rows import ABSENT
from iofm_ext.data.settings import EncodeSettings

if TYPE_CHECKING:
    from iofm_ext.graph import CellGraph, FieldValues

Encoded = tuple[np.ndarray, np.ndarray | None]  # a field's ids and values: [rows] or [rows, slots]

_ROWS_TO_JUDGE = 100  # fewer say too little to drop a column


def default_min_count(rows: int) -> int:
    return 1 if rows < 100 else 2 if rows < 50_000 else 5


class Coder:
    """A column of categories, and the base of the other coders.

    What is saved is `kind`, `format`, `vocabularies` (one a field) and `facts`.
    """

    _gaps_have_ids = True

    def __init__(
        self, column: str, kind: str, format: Any, settings: EncodeSettings, inferred: bool = False
    ) -> None:
        self.column, self.kind, self.format = column, kind, format
        self.vocabularies: dict[str, Vocabulary] = {}
        self.facts: dict[str, Any] = {}
        self.counts: dict[str, Counts] = defaultdict(partial(Counts, settings.max_categories))
        self._settings, self._inferred = settings, inferred
        self._rows = 0

    @property
    def key_format(self) -> Text:
        """The format of what the vocabularies hold."""
        return self.format

    def slots(self, column: Column) -> int:
        """The most that a row takes, or a little more, if that can be many."""
        return 0

    def observe(self, column: Column, training: np.ndarray, labels: np.ndarray) -> None:
        self._rows += int(training.sum())
        self._count(column, training, labels)

    def _count(self, column: Column, training: np.ndarray, labels: np.ndarray) -> None:
        if self.kind != "hash":
            self.counts[""].add(self.format.keys(column), column.totals(training))

    def _min_count(self) -> int:
        if "min_count" not in self.facts:
            single = self._settings.single_ids and self._holds_ids()
            usual = 1 if single else default_min_count(self._rows)
            self.facts["min_count"] = self._settings.min_count or usual
        return int(self.facts["min_count"])

    def _holds_ids(self) -> bool:
        return self.kind == "category"

    def finish(self) -> None:
        """Choose the fields if they are not chosen yet; then give ids to the frequent values."""
        new, most = not self.vocabularies, self._settings.max_categories
        buckets, exact = self._settings.hash_buckets, self.facts.get("exact", False)
        if new:
            self._choose_fields()
        for part, vocabulary in self.vocabularies.items():
            counts = self.counts[part]
            fitted = vocabulary.grow(counts, self._min_count(), most, self._gaps_have_ids, exact)
            if new and (counts.overflowed or not fitted) and vocabulary.edges is None:
                self.vocabularies[part] = replace(vocabulary, buckets=buckets)
            elif not (new or fitted or vocabulary.buckets):
                self.vocabularies[part] = replace(vocabulary, buckets=buckets, buckets_last=True)
        self.counts.clear()

    def _choose_fields(self) -> None:
        if self.kind == "hash":
            self.vocabularies[""] = Vocabulary(self.format, buckets=self._settings.hash_buckets)
        elif not self._never_repeats():
            self.vocabularies[""] = Vocabulary(self.key_format)

    def _never_repeats(self) -> bool:
        """Whether values hardly ever recur, so that as categories they say nothing of a new row."""
        counts = self.counts[""]
        once = not counts.frequent(2) if counts.overflowed else len(counts.of) > 0.99 * self._rows
        return self._inferred and once and self._rows >= _ROWS_TO_JUDGE

    def fields(self) -> list[Field]:
        fields = []
        for part, vocabulary in self.vocabularies.items():
            name = f"{self.column}.{part}" if part else self.column
            # A bin or a bucket marks a value as unknown only where most values have their own id.
            shared = self.facts.get("binned") or (vocabulary.buckets and not vocabulary.values)
            first = 1 if shared else vocabulary.first_value
            fields.append(Field(name, self.column, self.kind, vocabulary.size, first))
        return fields

    def encode(self, column: Column) -> list[Encoded]:
        return [(column.per_row(self.vocabularies[""].ids(column)), None)]

    def emit(self, graph: CellGraph) -> list[FieldValues]:
        """`encode` as part of an ONNX graph, with an input for the column."""
        vocabulary = self.vocabularies[""]
        return [graph.field(vocabulary.emit(graph, vocabulary.graph_input(graph, self.column)))]

    def feature_name(self, part: str, id: int) -> str:
        return self.vocabularies[part].name(id)


class ListCoder(Coder):
    """Several categories in a cell. Each of n has the value 1 / sqrt(n), to tame long lists."""

    _gaps_have_ids = False

    @property
    def key_format(self) -> Text:
        return self.format.item

    def slots(self, column: Column) -> int:
        return self.format.most_items(column)

    def _count(self, column: Column, training: np.ndarray, labels: np.ndarray) -> None:
        items, lengths = self.format.split(column)
        counts = items.totals(np.repeat(column.totals(training), lengths))
        self.counts[""].add(self.key_format.keys(items), counts)

    def _never_repeats(self) -> bool:
        return False

    def encode(self, column: Column) -> list[Encoded]:
        items, lengths = self.format.split(column)
        vocabulary = self.vocabularies[""]
        found = vocabulary.ids(items)
        found = items.per_row(np.where(found == vocabulary.missing_id, ABSENT, found))
        owners = np.repeat(np.arange(len(lengths)), lengths)[found != ABSENT]
        lengths = np.bincount(owners, minlength=len(lengths))
        ids = np.full((len(lengths), lengths.max(initial=1)), ABSENT, np.int32)
        ids[owners, positions_within(lengths)] = found[found != ABSENT]
        values = (ids != ABSENT) / np.sqrt(np.maximum(lengths, 1))[:, None]
        return [(column.per_row(ids), column.per_row(values.astype(np.float32)))]

    def emit(self, graph: CellGraph) -> list[FieldValues]:
        vocabulary = self.vocabularies[""]
        ids = vocabulary.emit(graph, vocabulary.graph_input(graph, self.column, f"{self.column}.n"))
        present = ((ids > ABSENT) & ~ids.equals(vocabulary.missing_id)).to(np.float32)
        return [graph.field(ids, present / present.sum(1, keep=True).op("Max", 1).op("Sqrt"))]


class HistoryCoder(ListCoder):
    """A list of another column's values. It counts them for that column, and has the same ids."""

    def share(self, owner: Coder) -> None:
        self.format = replace(self.format, item=owner.format)
        self.vocabularies, self.counts = owner.vocabularies, owner.counts
        self._is_hashed = owner.kind == "hash"

    def _count(self, column: Column, training: np.ndarray, labels: np.ndarray) -> None:
        if not self._is_hashed:
            super()._count(column, training, labels)

    def finish(self) -> None:
        """That is for the other column's coder to do."""
