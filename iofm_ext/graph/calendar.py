"""Calendar parts of moments that arrive as numbers."""

import numpy as np

from iofm_ext.graph.builder import Value
from iofm_ext.graph.tables import Steps, stepped

_DAYS_IN_400_YEARS = 146_097
_MOST_SECONDS = 3e11  # past the year 9999; more are milliseconds
_MOST_MILLISECONDS = 1e13
_FEWEST_SECONDS = 1e9  # beside dates in digits, fewer are a date that does not exist


def calendar_parts(numbers: Value, digits: str | None) -> tuple[dict[str, Value], Value]:
    """The parts, NaN where a number is, and which numbers are no moment.

    A number is a date in `digits` (YYYYMMDD if None) where it can be, and else counts from 1970.
    """
    hourly = digits is not None and digits.endswith("HH")
    stamp = numbers // 100 if hourly else numbers
    short = digits is not None and not digits.startswith("YYYY")
    shift = _stepped(stamp, _stamp_to_days(short))
    counts, size = shift.op("IsNaN"), numbers.op("Abs")
    stated, wrong = (stamp + shift) * 24, size > _MOST_MILLISECONDS
    if hourly:
        hour = numbers - stamp * 100
        stated, wrong = stated + hour, wrong | (~counts & (hour > 23))
    if digits:
        wrong = wrong | (counts & (size < _FEWEST_SECONDS))
    hours = stated.unless(counts, numbers.unless(size > _MOST_SECONDS, numbers / 1000) // 3600)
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
