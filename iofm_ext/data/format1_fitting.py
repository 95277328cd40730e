"""Kinds and held-out rows as format 1 chose them.

A checkpoint holds no encoder, so its run resumes only if the rows are encoded again as they were.
The checkpoint's checksums of the rows tell whether they are.
"""

import re
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from iofm_ext.data.cells.dates import is_date
from iofm_ext.data.cells.inference import EPOCHS, INDEX_NAME, SERIAL_DAYS, Format, date_format
from iofm_ext.data.cells.lists import Items, items_of
from iofm_ext.data.cells.numbers import Normalised
from iofm_ext.data.cells.sample import Sample, samples_of
from iofm_ext.data.encode.coders import Coder
from iofm_ext.data.encode.format1 import was_lenient
from iofm_ext.data.encode.moments import DateCoder
from iofm_ext.data.encode.quantities import NumberCoder
from iofm_ext.data.encode.table import TableFeatures
from iofm_ext.data.encode.targets import Targets, key_hashes
from iofm_ext.data.encode.vocabulary import FEW_VALUES
from iofm_ext.data.hold_out import FEWEST_HELD_OUT, HoldOut
from iofm_ext.data.read.blocks import Block
from iofm_ext.data.read.opening import partition_cells
from iofm_ext.data.spelling import Key, has_digit, is_number, normalised

_TIME_NAME = re.compile(r"time|date|stamp|epoch|created|updated|^ts$")
_CALENDAR = ((1.9e11, 2.1e11), (1.9e13, 2.1e13))  # yyyymmddhhmm, and with seconds
_YYYYMMDD = (19_000_000, 21_000_000)


class Format1HoldOut(HoldOut):
    """Each block gives its share of each class, whatever the groups."""

    def of(self, block: Block, labels: np.ndarray) -> np.ndarray:
        held = np.zeros(block.size, bool)
        if self._share * block.size >= FEWEST_HELD_OUT:
            other = (labels != labels[0]) & (self._targets.task == "binary")
            for rows in map(np.flatnonzero, (~other, other)):
                if len(rows) > 1:
                    due = min(max(round(self._share * len(rows)), 1), len(rows) - 1)
                    held[self._rng.choice(rows, due, replace=False)] = True
        return held


class Format1Targets(Targets):
    """The first block sets the origin, the last class is positive, and groups are normalised."""

    _began = False

    def observe(self, block: Block) -> None:
        super().observe(block)
        if self.task == "regression" and not self._began:
            self.origin, self._began = 0.0, True
            mean, spread = (labels := self.labels(block)).mean(), max(labels.std(), 1e-3)
            self.origin = float(mean.round()) if abs(mean) > 1000 * spread else 0.0

    def finish(self, positive: Any) -> None:
        last = max(self._class_keys(), key=lambda key: (isinstance(key, str), key), default=None)
        super().finish(last if positive is None else positive)

    def encode(self, block: Block) -> dict[str, np.ndarray]:
        targets = super().encode(block)
        if groups := block.roles.get("group"):
            targets["groups"] = groups.per_row(key_hashes(Normalised().keys(groups)))
        return targets


class _NumberCoder(NumberCoder):
    def _choose_kind(self, bins: int) -> int:
        if self.kind == "bins" and self._needs_knots():
            self.kind = "knots"
        elif self.kind == "number" and self._histogram.size_effect().is_all:
            self.kind, counts = "bins", self.counts[""]
            counts.of = {key: n for key, n in counts.of.items() if isinstance(key, str)}
        return bins


class _DateCoder(DateCoder):
    def _days_recur(self, days: np.ndarray) -> bool:
        return True

    def _follows_months(self) -> bool:
        return False

    def _parts_to_come(self, varied: list[str]) -> list[str]:
        return [] if varied else ["weekday"]


class Format1Table(TableFeatures):
    CODERS: ClassVar[dict[str, type[Coder]]] = TableFeatures.CODERS | {
        "number": _NumberCoder,
        "bins": _NumberCoder,
        "date": _DateCoder,
    }

    def decide(self, samples: dict[str, Sample], stated: dict[str, str]) -> None:
        """That is left to the first block in which a column has a value."""
        self._guesses, self._stated = True, stated
        self._order, self._samples = list(samples), dict[str, Sample]()

    def observe(self, block: Block, training: np.ndarray, labels: np.ndarray) -> None:
        waiting = set(self._order).difference(self._samples, partition_cells(block.place.origin))
        for name, sample in samples_of([block], block.columns.keys() - waiting)[0].items():
            if name in self._stated or not sample.empty:
                self._begin(name, sample)
        self.coders = {name: self.coders[name] for name in self._order if name in self.coders}
        super().observe(block, training, labels)

    def _begin(self, name: str, sample: Sample) -> None:
        self._samples[name] = sample
        keys = [normalised(cell, sample.decimal) for cell in sample.cells]
        kind, _, separator = (self._stated.get(name) or _kind(sample, keys)).partition(":")
        format: Format = Normalised(whole=not any(isinstance(key, float) for key in keys))
        if kind == "date":
            format = date_format(sample)
        elif kind == "multi":
            separator = separator or max("|;, ", key="".join(sample.texts).__contains__)
            format = Items(separator, Normalised("."))
        if kind != "ignore":
            self._add(name, kind, format, name not in self._stated)

    def finish(self) -> None:
        super().finish()
        for name, coder in self.coders.items():
            texts = self._samples[name].texts
            words = [text for text in texts if text.isalnum() and len(texts) <= FEW_VALUES]
            spelt = {key: word for word in words if (key := str(normalised(word))) != word}
            coder.vocabularies = {
                part: replace(v, twins=[], lenient=was_lenient(v.values, v.buckets), spelt=spelt)
                for part, v in coder.vocabularies.items()
            }


def _kind(sample: Sample, keys: list[Key]) -> str:
    texts = sample.texts
    if INDEX_NAME.fullmatch(sample.name):
        return "ignore"
    bracketed = all(text[0] + text[-1] == "[]" for text in texts)
    if sample.lists or bracketed or sum("|" in text for text in texts) > 0.02 * len(texts):
        return "multi:|"
    if all(text.isalpha() and len(text) < 8 for text in texts):
        return "category"
    numeric = list(map(is_number, keys))
    words = numeric.count(False)
    if words <= min(2, len(keys) - words - 1) or sample.share(numeric) >= 0.9:
        if _are_moments(re.sub(r"[\W_]+", "", sample.name.casefold()), keys):
            return "date"
        return "bins" if sum(isinstance(key, float) for key in keys) > 0.1 * len(keys) else "number"
    if sample.share(map(is_date, texts)) > max(0.5, 0.9 * sample.share(map(has_digit, keys))):
        return "date"
    return next((f"multi:{mark}" for mark in ";," if _joins_lists(mark, texts)), "category")


def _are_moments(name: str, keys: list[Key]) -> bool:
    ranges = (*EPOCHS, *_CALENDAR, *((SERIAL_DAYS, _YYYYMMDD) if "date" in name else ()))
    return bool(_TIME_NAME.search(name)) and all(
        not isinstance(key, str) and any(low < key < high for low, high in ranges) for key in keys
    )


def _joins_lists(separator: str, texts: list[str]) -> bool:
    lists = [[item.strip() for item in items_of(text, separator)] for text in texts]
    items = [item for cell in lists for item in cell]
    joined, varied = sum(separator in text for text in texts), len(set(map(len, lists))) > 1
    return joined > 0.3 * len(texts) and varied and 2 * len(set(items)) <= len(items)
