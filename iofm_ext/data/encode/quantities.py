"""Coders for numbers whose size matters."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from iofm_ext.data.cells.measures import Measure
from iofm_ext.data.cells.sample import FEW_NUMBERS
from iofm_ext.data.encode.coders import Coder, Encoded
from iofm_ext.data.encode.features import UNKNOWN, UNKNOWN_NAME
from iofm_ext.data.encode.histogram import Histogram, default_bins
from iofm_ext.data.encode.vocabulary import Vocabulary
from iofm_ext.data.read.blocks import Column
from iofm_ext.data.rows import ABSENT
from iofm_ext.data.spelling import has_digit, meaning

if TYPE_CHECKING:
    from iofm_ext.graph import CellGraph, FieldValues, Value

_SMALL_TABLE = 30_000  # rows
_FEWEST_FOR_KNOTS = 10  # distinct numbers
_ROWS_TO_WARN, _MOSTLY = 100, 0.8
_MOST_DEVIATIONS = 100


class NumberCoder(Coder):
    """Numbers. "bins" puts them all in quantile bins, "number" only those that are rare, and
    "knots" shares each between the two nearest of a few quantiles. Words are categories.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._histogram = Histogram()
        self._outgrown = 0.0  # rows

    def _count(self, column: Column, training: np.ndarray, labels: np.ndarray) -> None:
        counts, numbers = column.totals(training), self.format.numbers(column)
        at, words = _words(column, numbers)
        if self.kind == "number":
            self.counts[""].add(self.format.keys(column), counts)
        else:
            self.counts[""].add(self.format.keys(words), counts[at])
        if not self.vocabularies:
            if any(has_digit(meaning(word)) for word in words.cells):
                self.facts["any_text"] = True
            seen = labels * training
            self._histogram.add(numbers, counts, column.totals(seen), column.totals(seen**2))
        elif (edges := self.vocabularies[""].edges) and self.kind != "number":
            self._outgrown += counts @ (numbers > edges[-1]) * (len(edges) > 2)
        elif not edges and self.format.whole:
            self._outgrown += counts @ (numbers % 1 > 0)

    def finish(self) -> None:
        if self._outgrown > _MOSTLY * self._rows >= _MOSTLY * _ROWS_TO_WARN:
            warnings.warn(
                f"column {self.column!r} is of little use now: most of its numbers are unlike "
                "those that its bins were drawn for. Train a new model, with the kind 'category' "
                "if they are ids",
                stacklevel=2,
            )
        super().finish()

    def _choose_fields(self) -> None:
        histogram, rows = self._histogram, self._rows
        bins = self._settings.bins or default_bins(rows)
        if self._inferred:
            bins = self._choose_kind(bins)
        if self.kind == "knots":
            segments = self._settings.bins or min(max(round(math.sqrt(rows) / 5), 4), 12)
            knots = self.facts["knots"] = (
                histogram.knots(segments) if len(histogram.points) else [0.0]
            )
            edges: list[float] | None = knots[1:]  # so a number's bin is its lower knot
        elif self.kind == "bins":
            edges = histogram.edges(bins) if len(histogram.points) else None
        elif self._never_repeats():
            return
        else:
            # Bins are drawn over the rare numbers only, so that every bin gets trained.
            rare = histogram.counts < self._min_count() if histogram.exact else histogram.counts > 0
            among = histogram.counts[rare].sum()
            bins = min(bins, int(among // max(rows / bins / 4, 2 * self._min_count())))
            edges = histogram.edges(bins, rare) if bins > 1 else None
            self.facts["binned"] = bool(histogram.exact and among > rows / 2 and edges)
        self.facts.setdefault("binned", True)
        self.vocabularies[""] = Vocabulary(self.format, edges=edges)
        self._histogram = Histogram()

    def _choose_kind(self, bins: int) -> int:
        """Settles, by all rows and their labels, what a sample left open. Returns the bins."""
        histogram, counts, points = self._histogram, self.counts[""], self._histogram.points
        smooth = self.kind == "bins"
        if self.kind == "number":
            words = {
                k: n
                for k, n in counts.of.items()
                if isinstance(meaning(k, self.format.decimal), str)
            }
            if len(points) <= FEW_NUMBERS and len(counts.of) - len(words) > len(points):
                return bins  # codes such as 007 and 7
            if histogram.is_quantity():
                self.kind = "bins"
            elif not self.format.whole:  # a few fractions: a bin each
                self.kind, bins = "bins", self._settings.bins or max(bins, len(points))
            elif self._never_repeats() and 4 * self._rows < np.ptp(points) and points[-1] < 2**53:
                self.kind, smooth = "bins", True  # neither a count of the rows nor a hash
            if self.kind == "bins":
                counts.of = words
        if smooth and self._needs_knots():
            self.kind = "knots"
        return bins

    def _holds_ids(self) -> bool:
        """Otherwise rare numbers are needed to train the bins, in which new ones fall."""
        if self.kind != "number":
            return False
        return not (self._histogram.size_effect().beats_counts or self._histogram.has_rare_tails())

    def _needs_knots(self) -> bool:
        """A small table cannot afford enough bins to follow a continuous column."""
        continuous = len(self._histogram.points) > max(self._rows / 10, _FEWEST_FOR_KNOTS)
        return continuous and self._rows < _SMALL_TABLE

    def encode(self, column: Column) -> list[Encoded]:
        vocabulary = self.vocabularies[""]
        if self.kind == "number":
            ids = vocabulary.ids(column)
            if np.count_nonzero(ids) == len(ids):
                return [(column.per_row(ids), None)]
            numbers = self.format.numbers(column)
        else:
            numbers = self.format.numbers(column)
            ids = self._word_ids(column, numbers)
        if vocabulary.edges is not None:
            bins = vocabulary.bounds.searchsorted(numbers, "right")
            np.copyto(ids, bins, "unsafe", (ids == UNKNOWN) & (numbers == numbers))
        if self.kind != "knots":
            return [(column.per_row(ids), None)]
        knots = self.facts["knots"]
        place = np.interp(numbers, knots, range(1, len(knots) + 1))
        upper_share = np.where(place > ids, place - ids, 0) * (numbers == numbers)
        values = np.array([(1 - upper_share) * (ids != ABSENT), upper_share], np.float32).T
        pairs = np.array([ids, np.where(upper_share > 0, ids + 1, ABSENT)], np.int32).T
        return [(column.per_row(pairs), column.per_row(values))]

    def emit(self, graph: CellGraph) -> list[FieldValues]:
        vocabulary = self.vocabularies[""]
        numbers = cells = vocabulary.graph_input(graph, self.column)
        ids = vocabulary.emit(graph, cells, self.kind != "number" or not vocabulary.buckets)
        if cells.is_text:  # 1,5 and $5 are numbers that the graph cannot read; 12 kg may be none
            numbers = graph.parsed(cells)
            wordy = self.kind == "number" or self.facts.get("any_text")
            other = r"\PL*" if wordy and not isinstance(self.format, Measure) else ".*"
            unread = cells.matches(rf"{other}\d{other}") & numbers.op("IsNaN")
            graph.refuse(unread & ids.equals(UNKNOWN))
        knots = self.facts.get("knots")
        return [graph.field(ids, next_share=graph.share_between(numbers, knots) if knots else None)]

    def _word_ids(self, column: Column, numbers: np.ndarray) -> np.ndarray:
        """The ids of the values that are no numbers; UNKNOWN for those that are."""
        ids = np.zeros(len(numbers), np.int32)
        if np.count_nonzero(numbers != numbers):
            at, words = _words(column, numbers)
            for position, word in zip(at.tolist(), words.cells, strict=True):
                if has_digit(meaning(word)) and not self.facts.get("any_text"):  # such as "12 kg"
                    raise column.error(position, "is not a plain number, as those in training were")
            ids[at] = self.vocabularies[""].ids(words)
        return ids

    def magnitudes(self) -> np.ndarray:
        """For each id, its number or the lower end of its bin; NaN if it has neither."""
        vocabulary = self.vocabularies[""]
        found = np.full(vocabulary.size, np.nan)
        if vocabulary.edges is not None:
            found[1 : 1 + len(vocabulary.bounds)] = vocabulary.bounds
        for id, key in enumerate(vocabulary.values, vocabulary.first_value):
            if not isinstance(number := meaning(key, self.format.decimal), str):
                found[id] = number
        return found

    def feature_name(self, part: str, id: int) -> str:
        knots = self.facts.get("knots", ())
        return (
            f"near {knots[id - 1]:.7g}" if 0 < id <= len(knots) else super().feature_name(part, id)
        )


def _words(column: Column, numbers: np.ndarray) -> tuple[np.ndarray, Column]:
    """The values that are no numbers, and their positions."""
    at = (numbers != numbers).nonzero()[0]
    return at, Column(column.name, [column.values[n] for n in at.tolist()], None, column.place)


class ValueCoder(Coder):
    """A number that scales one embedding, once standardised."""

    _moments: Any = None  # for each position: a count, and sums of offsets and of their squares

    def _matrix(self, column: Column) -> np.ndarray:
        return self.format.required(column, allow_missing=True, exact=False)[:, None]

    def _count(self, column: Column, training: np.ndarray, labels: np.ndarray) -> None:
        if not self.vocabularies:
            matrix, counts = self._matrix(column), column.totals(training)
            if self._moments is None:  # sums about a value of the column keep their digits
                self._origin = np.nan_to_num(np.fmax.reduce(matrix, 0)).astype(np.float64)
                self._moments = 0.0
            offsets = np.nan_to_num(matrix - self._origin, copy=False)
            self._moments += np.array([counts @ x for x in (matrix == matrix, offsets, offsets**2)])

    def finish(self) -> None:
        if not self.vocabularies:
            mean, square = self._moments[1:] / np.maximum(self._moments[0], 1)
            deviation = np.sqrt(np.maximum(square - mean**2, 0))
            # A regression's decay, which suits ids, would flatten a long vector.
            gain = len(mean) ** 0.25 if self._settings.task == "regression" else 1
            self.facts["mean"] = (self._origin + mean).tolist()
            self.facts["deviation"] = (np.where(deviation > 0, deviation, 1) / gain).tolist()
            self.facts["binned"] = True
            self.vocabularies[""] = Vocabulary(self.format, edges=list(range(1, len(mean))))

    def encode(self, column: Column) -> list[Encoded]:
        matrix = self._matrix(column)
        scaled = (matrix - self.facts["mean"]) / self.facts["deviation"]
        values = np.nan_to_num(scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS), copy=False)
        values /= math.sqrt(matrix.shape[1])
        ids = np.where(np.isnan(matrix), ABSENT, np.arange(1, matrix.shape[1] + 1, dtype=np.int32))
        return [(column.per_row(ids), column.per_row(values.astype(np.float32)))]

    def _graph_matrix(self, graph: CellGraph) -> Value:
        return graph.rounded(graph.input(self.column, np.float64, "number")).widened()

    def emit(self, graph: CellGraph) -> list[FieldValues]:
        matrix, mean = self._graph_matrix(graph), np.array(self.facts["mean"])
        graph.refuse(matrix.op("IsInf"))
        scaled = (matrix - mean) / np.array(self.facts["deviation"])
        values = scaled.op("Clip", -_MOST_DEVIATIONS, _MOST_DEVIATIONS) / math.sqrt(len(mean))
        ids = graph.constant(np.arange(1, len(mean) + 1))
        return [graph.field(ids, values.unless(matrix.op("IsNaN"), 0).to(np.float32))]

    def feature_name(self, part: str, id: int) -> str:
        return "(value)" if id else UNKNOWN_NAME


class VectorCoder(ValueCoder):
    """The same for each position of a vector, so that the field's embedding is a projection."""

    def _matrix(self, column: Column) -> np.ndarray:
        return self.format.matrix(column)

    def _graph_matrix(self, graph: CellGraph) -> Value:
        return graph.input(self.column, np.float32, "vector", self.format.length).to(np.float64)

    def slots(self, column: Column) -> int:
        return self.format.length

    def feature_name(self, part: str, id: int) -> str:
        return "(vector)" if id else UNKNOWN_NAME
