"""A column's format and kind, from its name and a sample of its cells."""

import re
from dataclasses import asdict
from typing import Any

import numpy as np

from iofm_ext.data.cells.dates import Date, day_first_of, is_date, is_stamp
from iofm_ext.data.cells.lists import SEPARATORS, Items, items_of
from iofm_ext.data.cells.measures import Measure, measure_of
from iofm_ext.data.cells.numbers import Normalised, Number, may_be_thousands
from iofm_ext.data.cells.sample import FEW_NUMBERS, NEARLY_ALL, Sample, thinned
from iofm_ext.data.cells.text import Text, text_of
from iofm_ext.data.cells.vectors import Vector, numbers_in
from iofm_ext.data.limits import MAX_CELL_VALUES, MAX_VECTOR_LENGTH
from iofm_ext.data.spelling import MISSING_WORDS, has_digit, is_number, marks_of, meaning

Format = Text | Date | Items | Vector

_LISTS_TO_JUDGE = 300
_FORMATS = {
    kind.__name__.lower(): kind for kind in (Text, Number, Normalised, Measure, Date, Items, Vector)
}
EPOCHS = ((5e8, 4e9), (5e11, 4e12))  # seconds and milliseconds, from 1985 to 2096
SERIAL_DAYS = (30_000, 60_000)  # as a spreadsheet numbers them
_ID_ITEM = re.compile(r"-?[\w-]*\d[\w-]*")
_INTERVAL = re.compile(r"\([^,]+, [^,]+\]|\[[^,]+, [^,]+\)")  # a bin, as `pandas.cut` names it
INDEX_NAME = re.compile(r"Unnamed: \d+|__index_level_\d+__")  # a frame's index, saved by accident
# These two match a name as `_words` gives it.
_TIME_NAME = re.compile(r"time|date|stamp|epoch|created|updated|hour|day|\b(ts|dt|ds)\b| at$")
_THINGS = "user|item|artist|movie|product|song|track|customer|account|session|shop|store|ad"
_ID_NAME = re.compile(rf"\b(id|[gu]?uid|sku|zip|code|token)( \d+)?$|^id\b|^({_THINGS})(id)?$")


def format_state(format: Format) -> dict[str, Any]:
    state = {"type": type(format).__name__.lower(), **asdict(format)}
    return state | {"item": format_state(format.item)} if isinstance(format, Items) else state


def format_from(state: dict[str, Any]) -> Any:
    facts = {k: format_from(v) if k == "item" else v for k, v in state.items() if k != "type"}
    return _FORMATS[state["type"]](**facts)


def decide(sample: Sample, stated: str | None) -> tuple[str, Format]:
    """The kind and the format. A kind that the user has stated settles what it can."""
    kind, _, separator = (stated or "").partition(":")
    if not kind:
        return _infer(sample)
    if kind in ("multi", "history"):
        return kind, _items(sample, separator if kind == "multi" else "")
    if kind == "vector":
        return kind, _vector(sample, stated=True) or Vector(1)
    if kind == "date":
        return kind, _date_in_digits(sample) or date_format(sample)
    if kind in ("bins", "knots", "value") and (measure := measure_of(sample)):
        return kind, measure
    numeric = kind not in ("category", "hash") or _are_numbers(sample)
    return kind, _number(sample) if numeric else Text()


def time_format(sample: Sample) -> Date | Number:
    """For a column that orders rows. Numbers do that as they are, whatever they count."""
    if _are_numbers(sample):
        return _date_in_digits(sample) or _number(sample)
    return date_format(sample)


def _infer(sample: Sample) -> tuple[str, Format]:
    texts, name = sample.texts, _words(sample.name)
    if sample.empty or INDEX_NAME.fullmatch(sample.name):
        return "ignore", Text()
    if any(map(_INTERVAL.fullmatch, texts)):
        return "category", Text()
    if vector := _vector(sample):
        return "vector", vector
    if sample.lists or all(text[0] + text[-1] == "[]" for text in texts):  # as pandas saves them
        return "multi", _items(sample, "|")
    numeric = _are_numbers(sample)
    varied = not (numeric or _ID_NAME.search(name)) and len(texts) > FEW_NUMBERS
    if varied and (measure := measure_of(sample)):
        return "bins", measure
    dates = 0 if numeric else sample.share(map(is_date, texts))
    if dates > 0.5 and dates > NEARLY_ALL * sample.share(map(has_digit, texts)):
        return "date", date_format(sample)
    if separator := _list_separator(texts):
        return "multi", _items(sample, separator)
    if not numeric:
        return "category", Text()
    if _TIME_NAME.search(name) and (date := _date_in_digits(sample)):
        return "date", date
    number = _number(sample)
    few = sample.complete and len(texts) <= min(FEW_NUMBERS, max(sample.rows.sum() / 10, 10))
    if not (number.whole or few):
        return "bins", number
    return "category" if _ID_NAME.search(name) else "number", number


def _words(name: str) -> str:
    """artistID and artist_id as "artist id"."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()


def _are_numbers(sample: Sample) -> bool:
    """A word or two, such as "?", stands for a missing number however often it occurs."""
    numeric = [
        is_number(meaning(text)) and (has_digit(text) or "inf" in text) for text in sample.texts
    ]
    words = numeric.count(False)
    return any(numeric) and (
        words <= min(2, len(numeric) - words - 1) or sample.share(numeric) >= NEARLY_ALL
    )


def _number(sample: Sample) -> Number:
    fractions = sum(isinstance(meaning(cell, sample.decimal), float) for cell in sample.cells)
    if sample.decimal is None:  # these are refused where they stand
        fractions -= sum(map(may_be_thousands, sample.marked))
    return Number(sample.decimal, whole=fractions <= 0.1 * len(sample.cells))


def date_format(sample: Sample) -> Date:
    stated = sample.reading.day_first
    return Date(day_first_of(sample.texts) if stated is None else stated, sample.decimal)


def _date_in_digits(sample: Sample) -> Date | None:
    """For 20240131 and the like, Avazu's 14102100, and counts of seconds or days."""
    keys, name = [meaning(cell, sample.decimal) for cell in sample.cells], _words(sample.name)
    if not keys or any(isinstance(key, str) for key in keys):
        return None
    short = all(is_stamp(f"20{key}") for key in keys) and bool(re.search("hour|date|day|dt", name))
    if all(is_stamp(str(key)) for key in keys) and not (short and "hour" in name):
        return Date(digits="YYYYMMDDHH" if len(str(keys[0])) == 10 else None)
    if short:
        return Date(digits="YYMMDD" if len(str(keys[0])) == 6 else "YYMMDDHH")
    ranges = (*EPOCHS, SERIAL_DAYS) if re.search(r"date|\bday\b", name) else EPOCHS
    counts = all(any(low < float(key) < high for low, high in ranges) for key in keys)
    return Date(decimal=sample.decimal) if counts else None


def _vector(sample: Sample, stated: bool = False) -> Vector | None:
    """Lists of one length, of numbers that are no ids: fractions, signed numbers, or 0 and 1."""
    cells = sample.lists or [text for text in thinned(sample.texts, 50) if text != "[]"]
    if not stated and not sample.lists and any(map(marks_of, cells)):  # such as 1.234,5
        return None
    found = [numbers for numbers in map(numbers_in, cells) if numbers is not None]
    lengths = [len(numbers) for numbers in found]
    if not found or not (stated or len(found) >= NEARLY_ALL * len(cells)):
        return None
    length, numbers = max(set(lengths), key=lengths.count), np.concatenate(found)
    numbers = numbers[np.isfinite(numbers)]
    even = length > 1 and lengths.count(length) >= NEARLY_ALL * len(lengths)
    ids = not (numbers % 1).any() and numbers.min(initial=0) >= -1 and numbers.max(initial=0) > 1
    if not stated and (ids or not even):
        return None
    if length > MAX_VECTOR_LENGTH:
        limit = f"the limit is {MAX_VECTOR_LENGTH:,} numbers"
        raise ValueError(f"column {sample.name!r} holds vectors that are too long: {limit}")
    return Vector(length)


def _items(sample: Sample, separator: str) -> Items:
    text = "".join(sample.texts)
    separator = separator or max(SEPARATORS, key=text.__contains__)
    cells = thinned([*sample.lists, *sample.texts], _LISTS_TO_JUDGE)
    items = {text_of(item) for cell in cells for item in items_of(cell, separator)} - MISSING_WORDS
    whole = all(re.fullmatch(r"-?\d+(\.0)?", item) for item in items)
    return Items(separator, Number(".", whole=True) if items and whole else Text())


def _list_separator(texts: list[str]) -> str | None:
    """The separator that turns distinct cells into lists of recurring items, if there is one."""
    texts = thinned(texts, _LISTS_TO_JUDGE)
    for separator in SEPARATORS:
        joined = [text for text in texts if separator in text]
        if len(joined) <= max(0.02 * len(texts), separator != "|"):
            continue
        if separator not in ";, ":  # the others have no other use
            return separator
        split = (items_of(text, separator)[:MAX_CELL_VALUES] for text in joined)
        lists = [[item.strip() for item in cell] for cell in split]
        items = [item for cell in lists for item in cell if item]
        if sum(map(bool, map(marks_of, joined))) >= NEARLY_ALL * len(joined):
            # 1,5 and 1,234 are numbers. But groups of thousands are not all 100 or more.
            if len(items) > 100 and all(
                len(item) == 3 and item.isdigit() and item >= "100" for item in items
            ):
                return separator
            continue
        varied = len(set(map(len, lists))) > 1 or len(joined) < len(texts)
        if all(map(_ID_ITEM.fullmatch, items)):
            # In a list, unlike in a phone number, an item may stand anywhere.
            moves = len({cell[0] for cell in lists} & {cell[-1] for cell in lists}) > 1
            if moves or len(items) > 4 * len(lists) or (varied and separator != " "):
                return separator
        # "Paris, France" always has two parts, and few names share their words.
        among = len(texts) if separator == " " else len(items) + len(texts) - len(joined)
        if varied and len(joined) > 0.3 * len(texts) and 2 * len(set(items)) <= among:
            return separator
    return None
