"""What a cell says, however it is spelt: `12`, `"012"` and `"1.2e1"` say 12, and `"yes"` says 1.

Ids come from exact text. This is for quantities, for values that training never saw, and for
models of format 1, which stored and hashed `normalised` keys: what that returns must not change.
"""

import datetime
import math
import numbers
import re
import struct
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

Key = int | float | str

MISSING = ""
INFINITIES = ("inf", "-inf")
SEQUENCES = (list, tuple, set, frozenset, np.ndarray)
# Below this size a fraction is rounded to float32, so that a float32 column matches its text.
ROUNDED_BELOW = 2.0**20

# What pandas reads as missing must be missing in a file too; so are a spreadsheet's error values.
_MISSING_WORDS = (
    *("", "NA", "N/A", "N/a", "n/a", "n.a.", "<NA>", "NaN", "nan", "NAN", "-NaN", "-nan", "NaT"),
    *("NULL", "null", "Null", "None", "\\N", "#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND"),
    *("1.#QNAN", "-1.#QNAN", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
MISSING_WORDS = frozenset(_MISSING_WORDS)
_WORDS: dict[str, Key] = {
    **{"yes": 1, "no": 0, "true": 1, "false": 0},
    **{
        sign + word: sign.strip("+") + "inf"
        for sign in ("", "+", "-")
        for word in ("inf", "infinity")
    },
}
_SPECIAL = frozenset(word.lower() for word in (*MISSING_WORDS, *_WORDS))
_INITIALS_OF_WORDS = frozenset(case(word[:1]) for word in _SPECIAL for case in (str, str.upper))
_INITIALS: dict[Key, Key] = {"y": 1, "t": 1, "n": 0, "f": 0}
_MOST_DIGITS = 40
_CLASSES = np.array(  # of bytes: 1 a digit, 2 a letter that no number has, 4 anything special
    [
        0 if c in "eE\n" else 1 if c.isdigit() else 2 if c.isalpha() or c == "_" else 4
        for c in map(chr, range(128))
    ]
    + [4] * 128,
    np.uint8,
)
_FLOAT32 = struct.Struct("f")

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WITH_POINT = re.compile(r"[1-9]\d{0,2}([, '\u2019]\d{3})+(\.\d+)?|\d*\.\d+([eE][-+]?\d+)?|\d+")
_WITH_COMMA = re.compile(r"[1-9]\d{0,2}([. '\u2019]\d{3})+(,\d+)?|\d+,\d+([eE][-+]?\d+)?|\d+")
_DRESSED = re.compile(r"([-+(]?)[$€£¥]? ?(-?)(\.?\d[\d.,'\u2019 eE+-]*?) ?[$€£¥%]?([-)]?)")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DURATION = re.compile(r"(-?\d+) days?,? \+?(\d+):(\d\d):(\d\d(?:\.\d+)?)")  # as pandas saves one
AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def normalised(value: Any, decimal: str | None = None) -> Key:
    """`meaning`, with fractions as `rounded` leaves them."""
    key = meaning(value, decimal)
    if type(key) is float and -ROUNDED_BELOW < key < ROUNDED_BELOW:
        return _number_key(*_FLOAT32.unpack(_FLOAT32.pack(key)))
    return key


def all_normalised(cells: Sequence[Any], decimal: str | None) -> list[Key]:
    """The same in bulk. Most ids, such as u17 or 68fd1e64, are seen at once to stay as they are."""
    keys = list(cells)
    odd: Sequence[int] = range(len(cells))
    if len(cells) > 64 and set(map(type, cells)) == {str}:
        data = np.frombuffer("\n".join(["", *cells]).encode(errors="replace"), np.uint8)
        if len(starts := np.flatnonzero(data == ord("\n"))) == len(cells):
            odd = np.flatnonzero(np.bitwise_or.reduceat(_CLASSES[data], starts) != 3).tolist()
    for position in odd:
        keys[position] = normalised(keys[position], decimal)
    return keys


def rounded(numbers: np.ndarray) -> np.ndarray:
    small = np.abs(numbers) < ROUNDED_BELOW
    numbers[small] = numbers[small].astype(np.float32)
    return numbers


def meaning(value: Any, decimal: str | None = None) -> Key:
    """A number, MISSING or other text. `decimal` is the decimal mark of text, if it is known."""
    if isinstance(value, str):
        if value.isalnum() and value.isascii():  # nearly all cells: spare them the rest
            if value.isdigit():
                return int(value) if len(value) <= _MOST_DIGITS else value
            if value.strip("0123456789eE") and (
                value[0] not in _INITIALS_OF_WORDS or value.lower() not in _SPECIAL
            ):
                return value
        return _text_key(value, decimal)
    if type(value) is int:
        return value
    if isinstance(value, (float, np.floating)):
        return _number_key(float(value))
    if value is None:
        return MISSING
    return _object_key(value)


def _number_key(number: float) -> Key:
    if not math.isfinite(number):
        return MISSING if math.isnan(number) else str(number)
    return int(number) if number.is_integer() and abs(number) < 10.0**_MOST_DIGITS else number


def _text_key(text: str, decimal: str | None) -> Key:
    text = text.strip()
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if text in MISSING_WORDS:
        return MISSING
    if len(text) > _MOST_DIGITS:
        return text
    if text[4:5] == "-" and _ISO_DATE.match(text):  # as a date, a moment or text, it is one value
        return text.replace("T", " ", text[10:11] == "T").removesuffix(" 00:00:00")
    if _PLAIN.fullmatch(text) and not (decimal == "," and _WITH_COMMA.fullmatch(text.lstrip("+-"))):
        return _parsed(text)
    if dressed := _DRESSED.fullmatch(text):
        before, inner, digits, after = dressed.groups()
        sign = "-" if inner or after or before in ("-", "(") else ""
        readings = readings_of(digits) if (before == "(") == (after == ")") else {}
        scale = "e-2" if "%" in text and "e" not in digits.lower() else ""
        if len(set(readings.values())) == 1:
            return _parsed(sign + readings.popitem()[1] + scale)
        if decimal in readings:
            return _parsed(sign + readings[decimal] + scale)
        if readings:  # 1.234 is plain as it stands, but 1,234 stays text until the mark is known
            return _parsed(sign + digits + scale) if "." in digits else sign + digits
    if " day" in text and (duration := _DURATION.fullmatch(text)):
        days, hours, minutes, seconds = map(float, duration.groups())
        return _number_key(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    return _WORDS.get(text.lower(), text)


def readings_of(digits: str) -> dict[str | None, str]:
    """The plain spelling of a number under each decimal mark that it allows."""
    readings: dict[str | None, str] = {}
    if _WITH_POINT.fullmatch(digits):
        readings["."] = re.sub("[, '\u2019]", "", digits)
    if _WITH_COMMA.fullmatch(digits):
        readings[","] = re.sub("[. '\u2019]", "", digits).replace(",", ".")
    return readings


def _parsed(text: str) -> Key:
    number = float(text)
    if abs(number) < 2**53:
        return _number_key(number)
    if "e" not in text.lower():
        return int(Decimal(text))  # an id too long for a float
    return _number_key(number) if math.isfinite(number) else text  # a hash such as 12e45678


def _object_key(value: Any) -> Key:
    if isinstance(value, (datetime.timedelta, np.timedelta64)):
        return _number_key(float(np.timedelta64(value) / np.timedelta64(1, "s")))
    if isinstance(value, (numbers.Integral, np.bool_)):
        return int(value)
    if isinstance(value, SEQUENCES):
        return "|".join(str(normalised(item)) for item in value)
    if isinstance(value, bytes):
        return meaning(value.decode(errors="backslashreplace"))
    if isinstance(value, (dict, complex)):
        raise TypeError(f"a cell must be a string, a number, a date or a list, not {value!r}")
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return meaning(str(value))


def marks_of(text: str) -> set[str | None]:
    """The decimal marks under which text is a number."""
    short = len(text) <= _MOST_DIGITS
    dressed = short and _DRESSED.fullmatch(
        unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    )
    return set(readings_of(dressed[3])) if dressed else set()


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of a column of numbers, if its cells show one and only one."""
    marks = [marks_of(cell) for cell in cells if cell not in MISSING_WORDS]
    shown = {mark for allowed in marks if len(allowed) == 1 for mark in allowed}
    return shown.pop() if len(shown) == 1 and 5 * marks.count(set()) < len(marks) else None


def is_number(key: Key) -> bool:
    """Whether a key is a number, be it infinite or of uncertain decimal mark."""
    return not isinstance(key, str) or key in INFINITIES or bool(AMBIGUOUS.fullmatch(key))


def has_digit(key: Key) -> bool:
    return any(map(str.isdigit, str(key)))


def loose_key(key: Key) -> Key:
    """A key without its letter case and closing period, and with Y and N as yes and no."""
    if not isinstance(key, str):
        return key
    text = key.casefold().removesuffix(".").replace("\u2019", "'").replace("\u2013", "-")
    return _INITIALS.get(text, _WORDS.get(text, text))
