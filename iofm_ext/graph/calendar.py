"""Calendar parts of moments that arrive as numbers."""

import numpy as np

from iofm_ext.graph.builder import Value
from iofm_ext.graph.tables import Steps, stepped

_DAYS_IN_400_YEARS = 146_097
_FEWEST_SECONDS = 1e9  # beside dates in digits, fewer are a date that does not exist
_MOST_DAYS, _SPREADSHEET_EPOCH = 100_000, 25_569
# By a count's size, how many make a second. For text, a caller's seconds may reach the year 9999.
_OF_NUMBERS = Steps(np.array([-np.inf, 1e10, 1e13, 1e16, 1e19]), 1e3 ** np.r_[:4, np.nan], 1)
_OF_TEXT = Steps(np.array([-np.inf, 3e11, 1e13]), np.array([1, 1e3, np.nan]), 1)
# What divides YYYYMMDDHHMM and YYYYMMDDHHMMSS to leave the date.
_TIMES = Steps(np.array([-np.inf, 19e10, 21e10, 19e12, 21e12]), np.array([1, 1e4, 1, 1e6, 1]), 1)


def calendar_parts(
    numbers: Value, digits: str | None, numeric: bool
) -> tuple[dict[str, Value], Value]:
    """The parts, NaN where a number is, and which numbers are no moment.

    A number is a date in `digits` (YYYYMMDD if None) where it can be, and else counts from 1970.
    If training's cells were `numeric`, it means all that it does to `Date.seconds`.
    """
    per_date: Value | int = 100 if "HH" in (digits or "") else 1
    if numeric and not digits:
        per_date = _stepped(numbers, _TIMES)
    stamp, size = numbers // per_date, numbers.op("Abs")
    hour = (numbers - stamp * per_date) * 100 // per_date
    shift = _stepped(stamp, _stamp_to_days((digits or "").startswith("YYMM")))
    counts, per_second = shift.op("IsNaN"), _stepped(size, _OF_NUMBERS if numeric else _OF_TEXT)
    seconds, wrong = numbers / per_second, per_second.op("IsNaN") | (~counts & (hour > 23))
    if digits:
        wrong = wrong | (counts & (size < _FEWEST_SECONDS))
    elif numeric:
        as_days = ((numbers - _SPREADSHEET_EPOCH) * 86_400).op("Round")
        seconds = as_days.where((numbers > 0) & (numbers < _MOST_DAYS), seconds)
        wrong = wrong | (counts & (stamp >= 19e6) & (stamp < 21e6))  # such as 20240231
    hours = ((stamp + shift) * 24 + hour).unless(counts, seconds // 3600)
    days = hours // 24
    return {**_civil(days), "weekday": (days + 3) % 7 + 1, "hour": hours - days * 24}, wrong


def _stamp_to_days(short: bool) -> Steps:
    """What to add to YYYYMMDD, or to YYMMDD, for the days since 1970; NaN if it is no date."""
    months = np.arange("2000-01" if short else "1900-01", "2100-02", dtype="datetime64[M]")
    days = months.astype("datetime64[D]").astype(np.int64)
    years, month = np.divmod(months[:-1].astype(np.int64), 12)
    firsts = (years + 1970 - 2000 * short) * 10_000 + (month + 1) * 100 + 1
    starts = np.column_stack([firsts, firsts + np.diff(days)])
    shifts = np.column_stack([days[:-1] - firsts, np.full(len(firsts), np.nan)])
    return Steps(np.append(-np.inf, starts), np.append(np.nan, shifts), np.nan)


def _civil(days: Value) -> dict[str, Value]:
    """By tables of the months from 1970 on, since the calendar repeats every 400 years."""
    months = np.arange(400 * 12)
    firsts = months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
    eras = days // _DAYS_IN_400_YEARS
    days = days - eras * _DAYS_IN_400_YEARS

    def by_month(results: np.ndarray) -> Value:
        return _stepped(days, Steps(np.append(-np.inf, firsts[1:]), results, np.nan))

    return {
        "year": by_month(1970 + months // 12) + eras * 400,
        "month": by_month(months % 12 + 1),
        "day": days - by_month(firsts - 1),
    }


def _stepped(numbers: Value, steps: Steps) -> Value:
    return stepped(numbers.unsqueeze(1), [steps]).reshape(-1)
