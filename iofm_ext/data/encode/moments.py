"""The coder for dates and times."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from iofm_ext.data.cells.dates import PARTS, calendar_parts
from iofm_ext.data.cells.numbers import Normalised
from iofm_ext.data.encode.coders import Coder, Encoded
from iofm_ext.data.encode.vocabulary import Vocabulary
from iofm_ext.data.read.blocks import Column, Place, factorised
from iofm_ext.data.spelling import MISSING, meaning

if TYPE_CHECKING:
    from iofm_ext.graph import CellGraph, FieldValues

_NO_PLACE = Place("")
_DAY, _BEGUN_DAYS, _ROWS_FOR_A_MONTH = 86_400, 2, 1_000
_SLOW_PARTS = PARTS[:2]  # the year and the month
_CELLS_TO_JUDGE = 20  # whether dates are written as numbers


class DateCoder(Coder):
    """A field for each part of the calendar that varies in training, or will on the next days."""

    key_format = Normalised()

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._days: Counter[float] = Counter()  # training rows, by the day since 1970

    def _beyond(self, parts: dict[str, Any]) -> list[tuple[str, int, Any]]:
        """Each part that stops at a latest value, that value, and which moments are later."""
        if not (latest := self.facts.get("latest")):
            return []
        late = parts["year"] * 12 + parts["month"] > latest["year"] * 12 + latest.get("month", 12)
        return [(part, value, late) for part, value in latest.items()]

    def _parts(self, seconds: np.ndarray) -> dict[str, Column]:
        parts = calendar_parts(seconds)
        for part, latest, late in self._beyond(parts):
            parts[part][late] = latest
        return {
            part: Column(self.column, *factorised(parts[part]), _NO_PLACE)
            for part in self.vocabularies or parts
        }

    def _count(self, column: Column, training: np.ndarray, labels: np.ndarray) -> None:
        if not all(isinstance(meaning(cell), str) for cell in column.values[:_CELLS_TO_JUDGE]):
            self.facts["numeric"] = True
        counts, seconds = column.totals(training), self.format.seconds(column)
        for part, numbers in self._parts(seconds).items():
            now = counts * np.isnan(seconds) if part in _SLOW_PARTS else counts  # see `finish`
            self.counts[part].add(self.key_format.keys(numbers), numbers.totals(now))
        seen = (counts > 0) & ~np.isnan(seconds)
        days, at = np.unique(seconds[seen] // _DAY, return_inverse=True)
        self._days.update(dict(zip(days.tolist(), np.bincount(at, counts[seen]), strict=True)))

    def finish(self) -> None:
        days, rows = np.array(sorted(self._days.items())).reshape(-1, 2).T
        self._days.clear()
        self._settle_latest(days, rows)
        for part, numbers in self._parts(days * _DAY).items():
            if part in _SLOW_PARTS:
                self.counts[part].add(self.key_format.keys(numbers), numbers.totals(rows))
        super().finish()

    def _settle_latest(self, days: np.ndarray, rows: np.ndarray) -> None:
        """What is to come is more like the last month than like the mean of all months.

        One that has only begun would carry an evening's luck, and so is still to come.
        """
        parts = calendar_parts(days * _DAY)
        if self.vocabularies:  # the last month's id follows a trickle better than a new one
            late = [rows[late] for _, _, late in self._beyond(parts)]
            if not late or len(late[0]) <= _BEGUN_DAYS or late[0].sum() < _ROWS_FOR_A_MONTH:
                return
        if not len(days):
            return
        begun = parts["day"][-1]
        before = days[days <= days[-1] - begun]
        daily = len(before) and days[-1] - begun - before[-1] <= _BEGUN_DAYS
        count = len(before) if daily and begun <= _BEGUN_DAYS else len(days)
        known = self.vocabularies["month"].values if "month" in self.vocabularies else []
        seasonal = {*parts["month"][:count], *known} >= set(range(1, 13))
        stopping = _SLOW_PARTS[:1] if seasonal else _SLOW_PARTS
        self.facts["latest"] = {part: int(parts[part][count - 1]) for part in stopping}

    def _choose_fields(self) -> None:
        varied = [part for part, n in self.counts.items() if len(n.of.keys() - {MISSING}) > 1]
        parts = {*varied, *self._parts_to_come(varied)}
        self.vocabularies = {part: Vocabulary(self.key_format) for part in PARTS if part in parts}

    def _parts_to_come(self, varied: list[str]) -> list[str]:
        """A model cannot gain a field, and the first log may span one day or one hour."""
        timed = "HH" in (self.format.digits or "") or self.counts["hour"].of.keys() - {MISSING, 0}
        dated = self.counts["year"].of.keys() - {MISSING, 1970}  # as a time alone is not
        return ["hour"] * bool(timed) + ["weekday"] * bool(dated or not timed)

    def encode(self, column: Column) -> list[Encoded]:
        return [
            (column.per_row(numbers.per_row(self.vocabularies[part].ids(numbers))), None)
            for part, numbers in self._parts(self.format.seconds(column)).items()
        ]

    def emit(self, graph: CellGraph) -> list[FieldValues]:
        digits, numeric = self.format.digits, self.facts.get("numeric", False)
        spelt = digits or ("a number as in training" if numeric else "YYYYMMDD")
        cells = graph.input(
            self.column, np.float64, f"date: seconds or milliseconds since 1970, or {spelt}"
        )
        parts = graph.calendar_parts(cells, digits, numeric)
        for part, latest, late in self._beyond(parts):
            parts[part] = parts[part].unless(late, latest)
        return [graph.field(v.emit(graph, parts[part])) for part, v in self.vocabularies.items()]
