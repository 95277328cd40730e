"""The coder for dates and times."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from iofm_ext.data.cells.dates import DAY, PARTS, calendar_parts
from iofm_ext.data.cells.numbers import Normalised
from iofm_ext.data.encode.coders import Coder, Encoded
from iofm_ext.data.encode.features import UNKNOWN, Field
from iofm_ext.data.encode.vocabulary import Vocabulary
from iofm_ext.data.read.blocks import Column, Place, factorised
from iofm_ext.data.spelling import MISSING, meaning

if TYPE_CHECKING:
    from iofm_ext.graph import CellGraph, FieldValues

_NO_PLACE = Place("")
_BEGUN_DAYS, _FEWEST_MONTHS = 2, 2
_SLOW_PARTS = PARTS[:2]  # the year and the month
_CELLS_TO_JUDGE = 20  # whether dates are written as numbers


class DateCoder(Coder):
    """A field for each part of the calendar that varies in training, or will on the next days."""

    key_format = Normalised()

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._days: Counter[float] = Counter()  # training rows, by the day since 1970

    def _parts(self, parts: dict[str, np.ndarray]) -> dict[str, Column]:
        return {
            part: Column(self.column, *factorised(parts[part]), _NO_PLACE)
            for part in self.vocabularies or parts
        }

    def _is_later(self, parts: dict[str, Any]) -> Any:
        year, month = self.facts["latest"]
        return parts["year"] * 12 + parts["month"] > year * 12 + month

    @cached_property
    def _stand_ins(self) -> dict[str, int]:
        """What is to come is more like the last month than like id 0, the mean of all."""
        latest = zip(_SLOW_PARTS, self.facts.get("latest", ()), strict=False)
        known = (
            (part, self.vocabularies[part], n) for part, n in latest if part in self.vocabularies
        )
        return {part: int(v.ids(Column("", [n], None, _NO_PLACE))[0]) for part, v, n in known}

    def fields(self) -> list[Field]:
        fields = zip(super().fields(), self.vocabularies, strict=True)
        return [replace(field, stand_in=self._stand_ins.get(part)) for field, part in fields]

    def _count(self, column: Column, training: np.ndarray, labels: np.ndarray) -> None:
        if not all(isinstance(meaning(cell), str) for cell in column.values[:_CELLS_TO_JUDGE]):
            self.facts["numeric"] = True
        counts, seconds = column.totals(training), self.format.seconds(column)
        for part, numbers in self._parts(calendar_parts(seconds)).items():
            now = counts * np.isnan(seconds) if part in _SLOW_PARTS else counts  # see `finish`
            self.counts[part].add(self.key_format.keys(numbers), numbers.totals(now))
        seen = (counts > 0) & ~np.isnan(seconds)
        days, at = np.unique(seconds[seen] // DAY, return_inverse=True)
        self._days.update(dict(zip(days.tolist(), np.bincount(at, counts[seen]), strict=True)))

    def finish(self) -> None:
        days, rows = np.array(sorted(self._days.items())).reshape(-1, 2).T
        self._days.clear()
        if not self.vocabularies and not self._days_recur(days):
            self.counts.pop("day", None)
        follows = self._follows_months()
        counted = self._counted_days(days) if follows else len(days)
        parts = calendar_parts(days[:counted] * DAY)
        for part, numbers in self._parts(parts).items():
            if part in _SLOW_PARTS:
                self.counts[part].add(self.key_format.keys(numbers), numbers.totals(rows[:counted]))
        super().finish()
        if follows:
            self._settle_latest(parts)

    def _follows_months(self) -> bool:
        """A model of format 1 goes on as it began."""
        return not self.vocabularies or "latest" in self.facts

    def _days_recur(self, days: np.ndarray) -> bool:
        """Otherwise a day of the month is one date: unknown tomorrow, and misleading in a month."""
        return len(days) >= _FEWEST_MONTHS * len(set(calendar_parts(days * DAY)["day"]))

    def _counted_days(self, days: np.ndarray) -> int:
        """Not those of a month that has only begun, whose id would carry one evening's luck."""
        begun = calendar_parts(days[-1:] * DAY)["day"].sum()
        before = days[days <= days[-1:] - begun]
        daily = len(before) and days[-1] - begun - before[-1] <= _BEGUN_DAYS
        return len(before) if daily and begun <= _BEGUN_DAYS else len(days)

    def _settle_latest(self, parts: dict[str, np.ndarray]) -> None:
        """The last year and month that have their ids."""
        months = np.column_stack([parts[part] for part in _SLOW_PARTS]).astype(int)
        for at, part in enumerate(_SLOW_PARTS):
            if part in self.vocabularies:
                ids = self.vocabularies[part].ids(Column("", months[:, at], None, _NO_PLACE))
                months = months[ids > UNKNOWN]
        self.facts["latest"] = max([self.facts.get("latest", []), *months[-1:].tolist()])
        vars(self).pop("_stand_ins", None)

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
        parts = calendar_parts(self.format.seconds(column))
        ids = {p: n.per_row(self.vocabularies[p].ids(n)) for p, n in self._parts(parts).items()}
        for part, id in self._stand_ins.items():
            ids[part][(ids[part] == UNKNOWN) & self._is_later(parts)] = id
        return [(column.per_row(found), None) for found in ids.values()]

    def emit(self, graph: CellGraph) -> list[FieldValues]:
        digits, numeric = self.format.digits, self.facts.get("numeric", False)
        spelt = digits or ("a number as in training" if numeric else "YYYYMMDD")
        cells = graph.input(
            self.column, np.float64, f"date: seconds or milliseconds since 1970, or {spelt}"
        )
        parts = graph.calendar_parts(cells, digits, numeric)
        ids = {part: v.emit(graph, parts[part]) for part, v in self.vocabularies.items()}
        for part, id in self._stand_ins.items():
            ids[part] = ids[part].unless(ids[part].equals(UNKNOWN) & self._is_later(parts), id)
        return list(map(graph.field, ids.values()))
