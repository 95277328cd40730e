"""A run's raw data, and its encoding into training and validation rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from iofm_ext.data import Encoder, RowCache, Rows, open_source, prepare
from iofm_ext.job.copies import copy_counts
from iofm_ext.job.plan import Plan
from iofm_ext.job.weights import down_sampled_alike, thinned
from iofm_ext.training.softmax import Positives
from iofm_ext.training.sources import Source, read
from iofm_ext.training.storage import PathLike


class Split(NamedTuple):
    encoder: Encoder
    rows: Source
    valid: Rows | None
    positives: Positives | None = None  # if the rows are a log of them


@dataclass(frozen=True)
class Dataset:
    source: Any
    valid: Any
    earlier: Encoder | None  # to grow
    folder: PathLike  # for the cache
    format1: bool  # whether the run began with checkpoints of that format
    label_limits: tuple[float, float] | None = None
    merged: bool = False  # whether the weights stand for copies

    def split(self, plan: Plan) -> Split:
        """With the validation rows that were given, or else those that the plan holds out."""
        # The rows of one time or of one group have both the clicks and the misses of their cells.
        if plan.hold_out and (unit := plan.count_unit) and not (plan.time or plan.group):
            return self._thinned(plan, unit)
        return self._encoded(plan, plan.hold_out)

    def whole(self, plan: Plan) -> Split:
        return self._encoded(plan, 0.0)

    def without_copies(self, plan: Plan) -> Dataset:
        rows = self.whole(plan).rows
        weights = copy_counts(read(rows, 0, len(rows)))
        return replace(self, source=open_source(self.source, weights=weights), merged=True)

    def _encoded(self, plan: Plan, hold_out: float) -> Split:
        settings, cache = plan.encode_settings, self.folder if plan.cache else None
        arguments = self.source, settings, self.valid, hold_out, plan.seed, cache, self.earlier
        encoder, rows, valid = prepare(*arguments, limits=self.label_limits, format1=self.format1)
        if valid and self.valid is not None and plan.negative_rate < 1 and not self.format1:
            valid = down_sampled_alike(valid, rows, plan.negative_rate)
        return Split(encoder, rows, valid)

    def _thinned(self, plan: Plan, unit: float) -> Split:
        """Holding out a whole row of counts would leave the clicks of its cell without misses."""
        encoder, rows, *_ = self.whole(plan)
        train: Any = [] if isinstance(rows, Rows) else RowCache(self.folder)
        valid = []
        for kept, held in thinned(rows, unit, plan.hold_out, plan.task == "binary", plan.seed):
            train.append(kept)
            valid.append(held)
        held = encoder.joined(valid, labelled=True)
        train = Rows.concat(train) if isinstance(rows, Rows) else train
        return Split(encoder, train, held if len(held) else None)
