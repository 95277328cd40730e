"""Labels, weights, groups and times."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iofm_ext.data.cells.inference import format_from, format_state, time_format
from iofm_ext.data.cells.numbers import Number
from iofm_ext.data.cells.sample import Sample
from iofm_ext.data.cells.text import text_of
from iofm_ext.data.read.blocks import Block, Column
from iofm_ext.data.spelling import INFINITIES, MISSING, Key, decimal_mark, loose_key, meaning

_LARGEST = float(np.finfo(np.float32).max)
_USUAL_PAIRS = ({0, 1}, {-1, 1})
_FAR_FROM_ZERO = 100  # standard deviations; float32 would keep five digits of the spread
_NEGATIONS = ("no", "not", "non", "never", "without", "didnt")
_NEGATING_PREFIXES = (*_NEGATIONS, "didnot", "un", "in", "ir", "im", "dis")


def _class_key(cell: Any, decimal: str | None = None) -> Key:
    return loose_key(meaning(cell, decimal))


def _is_rate(key: Key) -> bool:
    return isinstance(key, float) and 0 < key < 1


def _negates(one: Key, other: Key) -> bool:
    """As no_click does click or clicked, and dislike does like."""
    ours, theirs = (re.findall(r"[^\W_]+", str(key).replace("'", "")) for key in (one, other))
    word, negated = "".join(ours), "".join(theirs)
    stems = (negated, negated.removesuffix("d"), negated.removesuffix("ed"))
    if any(word == prefix + stem for prefix in _NEGATING_PREFIXES for stem in stems):
        return True
    return bool(set(ours).intersection(_NEGATIONS)) and not set(theirs).intersection(_NEGATIONS)


def _typed(texts: list[str]) -> list[Any]:
    """Classes from a text file, with the type that pandas would give them."""
    if {text.lower() for text in texts} == {"true", "false"}:
        return [text.lower() == "true" for text in texts]
    for kind in (int, float):
        with suppress(ValueError):
            return list(map(kind, texts))
    return texts


@dataclass
class Targets:
    """The label's coding. Beside the classes 0 and 1, a label between them is a click rate."""

    task: str
    classes: list[Any] = field(default_factory=list)  # as the user spelt them, negative first
    origin: float = 0.0
    decimals: dict[str, str | None] = field(default_factory=dict)  # by role
    time_format: dict[str, Any] | None = None
    _from_text = False  # whether the classes were read from a text file; not saved

    def _class_keys(self) -> list[Key]:
        return list(map(_class_key, self.classes))

    def decide(self, samples: dict[str, Sample]) -> None:
        """Take the decimal marks and the origin from a sample of each role."""
        self.decimals = {role: sample.decimal for role, sample in samples.items()}
        self.decide_time(samples)
        if self.task == "regression" and "label" in samples:
            keys = [meaning(cell, self.decimals["label"]) for cell in samples["label"].cells]
            numbers = np.array([key for key in keys if not isinstance(key, str)] or [0], float)
            numbers = numbers.clip(-_LARGEST, _LARGEST)
            if abs(numbers.mean()) > _FAR_FROM_ZERO * numbers.std():
                self.origin = float(np.median(numbers))

    def decide_time(self, samples: dict[str, Sample]) -> None:
        self.time_format = format_state(time_format(samples["time"])) if "time" in samples else None

    def times(self, block: Block) -> np.ndarray:
        """Each row's time as a float64 that is larger for later ones; NaN if it has none."""
        assert self.time_format is not None
        format, column = format_from(self.time_format), block.roles["time"]
        numeric = isinstance(format, Number)
        return column.per_row(format.numbers(column, True) if numeric else format.seconds(column))

    def observe(self, block: Block) -> None:
        """Takes the first two classes in order of appearance, so that an error names the third."""
        if self.task != "binary" or len(self.classes) == 2:
            return
        column = _label_column(block)
        self._from_text = column.place.reading.separator is not None
        keys, decimal = self._keys(column), self._decimal(column, "label")
        others = {key for key in (*keys, *self._class_keys()) if not _is_rate(key)}
        if others <= {0, 1, MISSING} and any(map(_is_rate, keys)):
            self.classes = [0, 1]
            return
        for position in dict.fromkeys(column.per_row(np.arange(len(keys))).tolist()):
            name = column.raw(position)
            if keys[position] not in (*self._class_keys(), MISSING, *INFINITIES):
                name = name.strip() if isinstance(name, str) else name
                plain = isinstance(name, (str, int, float)) and _class_key(name) == keys[position]
                self.classes.append(name if plain else meaning(name, decimal))
            if len(self.classes) == 2:
                break

    def finish(self, positive: Any) -> None:
        """Puts the positive class last. By default that is the one which the other negates, or
        else the one that sorts last."""
        if self.task != "binary":
            return
        keys = self._class_keys()
        if len(keys) < 2:
            raise ValueError(
                f"the label has only one class, {self.classes[0]!r}; it needs two. For a log of "
                "positives, use --task recommend or Recommender"
            )
        if self._from_text and all(isinstance(name, str) for name in self.classes):
            self.classes = _typed(self.classes)
        if positive is None:
            negated = [key for key, other in (keys, keys[::-1]) if _negates(other, key)]
            last = max(negated or keys, key=lambda key: (isinstance(key, str), key))
        elif (last := _class_key(positive)) not in keys:
            raise ValueError(f"the positive class {positive!r} is not one of {self.classes}")
        if keys[0] == last:
            self.classes.reverse()

    def labels(self, block: Block, fitting: bool = False) -> np.ndarray:
        """As float64. Unless `fitting`, the classes -1 and 0 stand for each other beside a 1."""
        column = _label_column(block)
        if self.task != "binary":
            return column.per_row(self._numbers(column, "label") - self.origin)
        codes = {key: code for code, key in enumerate(self._class_keys())}
        if fitting and codes.get(1) == 0:  # 1 is 1 whichever came first, and before the other shows
            codes = {key: 1 - code for key, code in codes.items()}
        rates = codes.keys() == {0, 1}
        if not fitting and set(codes) in _USUAL_PAIRS:
            codes[0] = codes[-1] = 1 - codes[1]
        keys = self._keys(column)
        found = [
            abs(codes[0] - float(k)) if rates and _is_rate(k) else codes.get(k, -1) for k in keys
        ]
        labels = column.per_row(np.array(found, np.float64))
        if (labels < 0).any():
            position = int(column.per_row(np.arange(len(found)))[np.argmax(labels < 0)])
            if keys[position] in (MISSING, *INFINITIES):
                raise column.error(position, "is infinite" if keys[position] else None)
            raise column.error(
                position,
                f"is a third class beside {' and '.join(map(repr, self.classes))}. Only binary "
                "classification is supported. For a continuous quantity, use the regression task",
            )
        return labels

    def encode(self, block: Block) -> dict[str, np.ndarray]:
        """The labels of a block, and its weights and groups if it has them, named as in `Rows`."""
        targets = {"labels": self.labels(block).astype(np.float32)}
        if "weight" in block.roles:
            targets["weights"] = self.weights(block)
        if groups := block.roles.get("group"):
            targets["groups"] = group_codes(groups)
        return targets

    def weights(self, block: Block) -> np.ndarray:
        column = block.roles["weight"]
        return column.per_row(self._numbers(column, "weight", 0).astype(np.float32))

    def _decimal(self, column: Column, role: str) -> str | None:
        """The stated mark or that of training; else what the cells show, as they make no score."""
        texts = (cell for cell in column.values[:500] if isinstance(cell, str))
        return column.place.reading.decimal or self.decimals.get(role) or decimal_mark(texts)

    def _keys(self, column: Column) -> list[Key]:
        decimal = self._decimal(column, "label")
        return [_class_key(cell, decimal) for cell in column.cells]

    def _numbers(self, column: Column, role: str, lowest: float = -_LARGEST) -> np.ndarray:
        numbers = Number(self._decimal(column, role), whole=True).required(column)
        if len(wrong := np.flatnonzero((numbers < lowest) | (numbers > _LARGEST))):
            raise column.error(int(wrong[0]), f"is not between {lowest:.2g} and {_LARGEST:.2g}")
        return numbers


def _label_column(block: Block) -> Column:
    if "label" not in block.roles:
        raise ValueError(f"{block.place.origin} has no labels")
    return block.roles["label"]


def group_codes(column: Column) -> np.ndarray:
    """A stable 64-bit hash of each row's group, so that blocks and files agree without a table."""
    whole = Number(".", whole=True)  # but NA may be Namibia
    keys = [whole.key(cell, ".") or text_of(cell) for cell in column.cells]
    if MISSING in keys:
        raise column.error(keys.index(MISSING), None)
    return column.per_row(key_hashes(keys))


def key_hashes(keys: Sequence[Key]) -> np.ndarray:
    digests = (hashlib.blake2b(ascii(key).encode(), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(digests), "<i8").astype(np.int64)
