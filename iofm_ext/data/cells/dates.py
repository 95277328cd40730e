"""Dates and times, however they are spelt, as seconds since 1970 and as calendar parts."""

import datetime
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from iofm_ext.data.read.blocks import Column
from iofm_ext.data.spelling import INFINITIES, Key, has_digit, meaning

PARTS = ("year", "month", "day", "weekday", "hour")
DAY = 86_400
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_SPREADSHEET_EPOCH = 25_569  # the serial number of 1 January 1970
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: number for number, name in enumerate(_MONTH_NAMES, 1)}

_MONTH = rf"(?:{'|'.join(_MONTH_NAMES)})[a-z]{{0,6}}"
_STAMP = re.compile(
    rf"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{{0,6}},?\ )?
    (?: (?P<a>\d{{4}}|\d\d?|{_MONTH}) (?P<mark>[-/.]\ ?|\ ) (?P<b>\d\d?|{_MONTH}) (?:st|nd|rd|th)?
        (?:[-/.,]\ ?|\ ) (?P<c>\d{{4}}|\d\d?) (?:$|[T_]|,?\ +) )?
    (?: (?P<hour>\d\d?) : (?P<minute>\d\d) (?: :(?P<second>\d\d) (?:[.,]\d+)? )?
        \ ? (?P<half>[ap]m)? \ ? (?:Z|UTC|GMT)?
        (?: (?P<sign>[-+]) (?P<hours>\d\d) :? (?P<minutes>\d\d)? )? )?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ISO_LINES = re.compile(
    r"(?:(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?)?Z?)?\n)*", re.A
)
_COMPACT = re.compile(
    r"((?:19|20)\d\d)(\d\d)(\d\d)(?:[T_ ]?(\d\d):?(\d\d)(?::?\d\d)?(Z|[-+]\d\d:?\d\d)?)?", re.A
)
_HOURLY = re.compile(r"(?:19|20)\d{8}")


def _stamp(key: Key) -> re.Match[str] | None:
    """The parts of a date or a time, also of one without marks, such as 20240131T0930."""
    text = str(key)
    if compact := _COMPACT.fullmatch(text):
        year, month, day, hour, minute, zone = compact.groups("")
        text = f"{year}-{month}-{day}" + (hour and f" {hour}:{minute}{zone}")
    return _STAMP.fullmatch(text) if text else None


def is_stamp(digits: str) -> bool:
    """Whether digits spell a year, a month, a day and perhaps a time."""
    return digits.isdigit() and is_date(_with_minutes(digits))


def _with_minutes(digits: str) -> str:
    return digits + "00" if _HOURLY.fullmatch(digits) else digits


def is_date(text: str) -> bool:
    """Whether text is a date or a time of day, in either order of day and month."""
    match = _stamp(text)
    if match is None or (match["mark"] in (".", " ") and _is_version(match)):
        return False
    return not (math.isnan(_seconds(match, True)) and math.isnan(_seconds(match, False)))


def _is_version(match: re.Match[str]) -> bool:
    """1.2.3 is; 01.02.03 and 1.2.03 9:30 are not."""
    parts = match.group("a", "b", "c")
    short = all(part.isdigit() and len(part) < 4 for part in parts)
    return short and match["hour"] is None and min(map(len, parts)) < 2


def _order_matters(match: re.Match[str]) -> bool:
    a, b = match.group("a", "b")
    return a is not None and a.isdigit() and b.isdigit() and len(a) < 4 and int(a) != int(b)


def _seconds(match: re.Match[str], day_first: bool) -> float:
    """NaN if there is no such moment."""
    seconds = 0
    a, b, c = match.group("a", "b", "c")
    if a is not None:
        if len(a) == 4 and a.isdigit():
            year, month, day = a, b, c
        elif not b.isdigit() or (day_first and a.isdigit()):
            year, month, day = c, b, a
        else:
            year, month, day = c, a, b
        try:
            century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
            number = _MONTHS.get(month[:3].lower()) or int(month)
            seconds = DAY * (
                datetime.date(century + int(year), number, int(day)).toordinal() - _EPOCH
            )
        except ValueError:
            return math.nan
    if match["hour"] is not None:
        hour, minute = int(match["hour"]), int(match["minute"])
        if hour > 23 or minute > 59:
            return math.nan
        if match["half"]:
            hour = hour % 12 + 12 * (match["half"].lower() == "pm")
        seconds += 3600 * hour + 60 * minute + min(int(match["second"] or 0), 59)
        if match["sign"]:
            offset = 3600 * int(match["hours"]) + 60 * int(match["minutes"] or 0)
            seconds += offset if match["sign"] == "-" else -offset
    return seconds


def _number_seconds(number: float) -> float:
    """A spreadsheet's day number, or seconds to nanoseconds since 1970."""
    if 0 < number < 100_000:
        return round((number - _SPREADSHEET_EPOCH) * DAY)
    for per_second in (1, 10**3, 10**6, 10**9):
        if abs(number) < 1e10 * per_second:
            return number // per_second
    return math.nan


def day_first_of(cells: Iterable[Any]) -> bool | None:
    """Whether the day comes first, if a number above 12 shows it."""
    for match in (_stamp(cell.strip()) for cell in cells if isinstance(cell, str)):
        if match and _order_matters(match) and max(int(match["a"]), int(match["b"])) > 12:
            return int(match["a"]) > 12
    return None


@dataclass(frozen=True)
class Date:
    day_first: bool | None = None  # None where training had no date that needs it
    decimal: str | None = None  # of a spreadsheet's day numbers
    digits: str | None = None  # how whole numbers spell a moment, if not as a count or as YYYYMMDD

    def seconds(self, column: Column) -> np.ndarray:
        """The moment of each value, in UTC if it has an offset; NaN if it is missing or a word."""
        reading = column.place.reading
        cells, decimal = column.cells, reading.decimal or self.decimal
        if len(cells) > 8 and not self.digits and (seconds := _iso_seconds(cells)) is not None:
            return seconds
        day_first = self.day_first if reading.day_first is None else reading.day_first
        seconds = np.full(len(cells), np.nan)
        for position, cell in enumerate(cells):
            key = meaning(cell, decimal)
            if self.digits and type(key) is int:
                key = _with_minutes("20" * self.digits.startswith("YYMM") + str(key))
            if match := _stamp(key):
                order = day_first
                if order is None and _order_matters(match):  # nobody writes month.day.year
                    order = day_first_of([match[0]]) if match["mark"][0] != "." else True
                    if order is None:
                        problem = "may have the day or the month first: set day_first"
                        raise column.error(position, problem)
                seconds[position] = _seconds(match, bool(order))
            elif not isinstance(key, str):
                seconds[position] = _number_seconds(key)
            if math.isnan(seconds[position]) and (has_digit(key) or key in INFINITIES):
                advice = ": set day_first" if is_date(str(key)) else ""
                raise column.error(position, f"is not a date like the others{advice}")
        return seconds


def _iso_seconds(keys: Sequence[Any]) -> np.ndarray | None:
    """NumPy's parser, which is many times quicker, for cells that are all in its format."""
    text = "\n".join("" if key is None else str(key) for key in keys) + "\n"
    if not _ISO_LINES.fullmatch(text) or text.count("\n") != len(keys):
        return None
    try:
        moments = np.array(text.replace("Z", "").split("\n")[:-1], "datetime64[s]")
    except ValueError:
        return None
    return np.where(np.isnat(moments), np.nan, moments.astype(np.int64))


def calendar_parts(seconds: np.ndarray) -> dict[str, np.ndarray]:
    """Each of PARTS, NaN where `seconds` is. Monday is weekday 1."""
    missing = np.isnan(seconds)
    whole = np.where(missing, 0, seconds).astype(np.int64)
    days = whole // DAY
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    day = days - months.astype("datetime64[D]").astype(np.int64)
    parts = np.array(
        [year + 1970, month + 1, day + 1, (days + 3) % 7 + 1, whole // 3600 % 24], float
    )
    parts[:, missing] = np.nan
    return dict(zip(PARTS, parts, strict=True))
