"""Numbers that all carry one unit or currency, such as 12,50 EUR, and durations such as 0:12:34."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iofm_ext.data.cells.numbers import Number
from iofm_ext.data.cells.sample import NEARLY_ALL, Sample, samples_of
from iofm_ext.data.cells.text import text_of
from iofm_ext.data.read.blocks import Block, Column, Place
from iofm_ext.data.spelling import is_number, meaning

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)", re.ASCII)
_SHORT = ("00", *"012345")
_LETTERS, _NUMBER = r"[^\W\d_]", r"[-+]?(?:\d[\d.,'\s]*)?\d"
# Other prefixes, and one letter at the end of the digits, are how ids and codes look.
_CURRENCIES = r"[A-Z]{1,3}\$|[₹₩₽₺₪฿]|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|SEK|NOK|DKK|Rs|Rp|kr)\.?"
_PREFIXED = re.compile(rf"({_CURRENCIES})\s?{_NUMBER}")
_UNIT = rf"°?{_LETTERS}{{1,7}}(?:/{_LETTERS}+|\.)?|[°₽₺₫]"
_SUFFIXED = re.compile(rf"{_NUMBER}(?!{_LETTERS}$)\s?({_UNIT})")


@dataclass(frozen=True)
class Measure(Number):
    prefix: str = ""
    suffix: str = ""

    def bare(self, cell: Any) -> Any:
        if isinstance(cell, (int, float)):
            return cell
        text = text_of(cell)
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = map(float, clock.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
        suffix = self.suffix
        if len(suffix) > 2 and not text.endswith(suffix):  # 1 day, but 5m is not 5ms
            suffix = suffix.removesuffix("s")
        return text.removeprefix(self.prefix).removesuffix(suffix).strip()

    def numbers(self, column: Column, exact: bool = False) -> np.ndarray:
        if not isinstance(column.values, np.ndarray):
            column = replace(column, values=list(map(self.bare, column.values)))
        return super().numbers(column, exact)


def measure_of(sample: Sample) -> Measure | None:
    if not (texts := sample.texts):
        return None
    if sample.share(map(_CLOCK.fullmatch, texts)) >= NEARLY_ALL:
        # Times of day have no hour 24, and are not mostly in hour 0, or spelt like a song's 3:45.
        leads = [text.split(":")[0] if _CLOCK.fullmatch(text) else "0" for text in texts]
        lasts = max(map(int, leads)) > 24 or sample.share(map(_SHORT.__contains__, leads)) > 0.5
        return Measure(".") if lasts else None
    for pattern in (_PREFIXED, _SUFFIXED):
        units = [match[1] if (match := pattern.fullmatch(text[:64])) else "" for text in texts]
        unit = Counter(units).most_common(1)[0][0]
        if unit and sample.share(map(unit.__eq__, units)) >= NEARLY_ALL:
            measure = Measure(prefix=unit) if pattern is _PREFIXED else Measure(suffix=unit)
            place = Place("", reading=sample.reading)
            column = Column(sample.name, list(map(measure.bare, texts)), None, place)
            bare = samples_of([Block(len(texts), place, {"": column})])[0][""]
            if bare.share(is_number(meaning(text)) for text in bare.texts) >= NEARLY_ALL:
                return replace(measure, decimal=bare.decimal)
    return None
