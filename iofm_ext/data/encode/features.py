"""What the encodings of tables and of libFM rows share."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

UNKNOWN = 0  # the id, in every field, of values that have no other
UNKNOWN_NAME = "(unknown)"

Slots = tuple[np.ndarray, np.ndarray | None, tuple[int, ...]]  # the ids, values and widths of Rows
State = tuple[dict[str, Any], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Field:
    """One field of a model's input."""

    name: str
    column: str | None  # None for libFM-like input
    kind: str
    size: int  # its ids are 0 to size - 1
    first_known: int = 1  # lower ids stand for values that were rare in training, or not there
    shares: int | None = None  # the field whose ids and table this one uses
    stand_in: int | None = None  # the id that new values had, whose weights they start with


def packed(document: Any) -> np.ndarray:
    """JSON as an array: vocabularies can be far larger than a file's header may be."""
    return np.frombuffer(bytearray(json.dumps(document), "ascii"), np.uint8)
