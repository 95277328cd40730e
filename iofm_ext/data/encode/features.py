"""What an encoder needs of the part that turns a block's columns or entries into ids."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from iofm_ext.data.read.blocks import Block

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


def packed(document: Any) -> np.ndarray:
    """JSON as an array: vocabularies can be far larger than a file's header may be."""
    return np.frombuffer(bytearray(json.dumps(document), "ascii"), np.uint8)


class Features(Protocol):
    fields: list[Field]

    @property
    def fieldless(self) -> bool: ...

    @property
    def has_values(self) -> bool: ...

    @property
    def multi_valued(self) -> bool: ...

    def observe(self, block: Block, training: np.ndarray, labels: np.ndarray) -> None:
        """Take note of the rows of a block where `training` is True."""

    def finish(self) -> None:
        """Give ids to what was observed. Ids given before stay as they are."""

    def encode(self, block: Block) -> Slots: ...

    def feature_name(self, field: int, id: int) -> str: ...

    def describe(self) -> dict[str, Any]:
        """The rules of the encoding as plain JSON, with one entry of "fields" for each field."""

    def state(self) -> State: ...
