"""The values that an option may take: how each is checked, read from a flag and described."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any


@dataclass(frozen=True)
class Range:
    wanted: str  # completes "must be ..."
    types: Any
    convert: Callable[[Any], Any] = lambda value: value
    accepts: Callable[[Any], bool] = lambda value: True
    parse: Callable[[str], Any] = str  # a flag's text

    def check(self, name: str, value: Any) -> Any:
        """The value as JSON holds it. Parameter searches hand in numpy's numbers."""
        if hasattr(value, "tolist") and not isinstance(value, type):
            value = value.tolist()
        complaint = f"{name} must be {self.wanted}, not {value!r}"
        if not isinstance(value, self.types) or (type(value) is bool and self.types in _NUMERIC):
            raise TypeError(complaint)
        if not self.accepts(value):
            raise ValueError(complaint)
        return self.convert(value)


_NUMERIC = (Integral, Real)


def whole(lowest: int, bits: int = 63) -> Range:
    limit = f" and below 2^{bits}" if bits < 63 else ""
    wanted = f"an integer, at least {lowest}{limit}"
    return Range(wanted, Integral, int, lambda value: lowest <= value < 2**bits, int)


def _number(bounds: str, accepts: Callable[[float], bool]) -> Range:
    return Range(f"a number, {bounds}", Real, float, accepts, float)


def one_of(*choices: str) -> Range:
    return Range(f"one of {', '.join(choices)}", object, accepts=lambda value: value in choices)


def sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


def _are_sizes(values: Any) -> bool:
    return len(values) > 0 and all(isinstance(size, Integral) and int(size) > 0 for size in values)


SIZE = whole(1)
POSITIVE = _number("finite and above 0", lambda value: 0 < value < math.inf)
STRENGTH = _number("finite and at least 0", lambda value: 0 <= value < math.inf)
SHARE = _number("at least 0 and at most 1", lambda value: 0 <= value <= 1)
BELOW_ONE = _number("at least 0 and below 1", lambda value: 0 <= value < 1)
ABOVE_ZERO = _number("above 0 and at most 1", lambda value: 0 < value <= 1)
SWITCH = Range("true or false", object, bool, lambda value: value in (False, True), json.loads)
SIZES = Range("integers above 0", Iterable, lambda v: [*map(int, v)], _are_sizes, sizes)
TEXT = Range("text", object, str)
PATH = Range("a name or a path", (str, os.PathLike), os.fspath)
LABEL = Range("text or a number", (str, int, float))
PAIRS = Range("names with values", Mapping, lambda pairs: json.loads(json.dumps(dict(pairs))))
