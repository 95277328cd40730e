"""Ids and fields for the columns of a table."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from iofm_ext.data.cells.inference import INDEX_NAME, decide, format_from, format_state
from iofm_ext.data.cells.sample import Sample
from iofm_ext.data.encode.coders import Coder, HistoryCoder, ListCoder
from iofm_ext.data.encode.features import Field, Slots, State, packed
from iofm_ext.data.encode.format1 import guess_spellings
from iofm_ext.data.encode.moments import DateCoder
from iofm_ext.data.encode.quantities import NumberCoder, ValueCoder, VectorCoder
from iofm_ext.data.encode.vocabulary import Vocabulary
from iofm_ext.data.limits import MAX_VECTOR_LENGTH, check_fields
from iofm_ext.data.read.blocks import Block
from iofm_ext.data.read.source import Header
from iofm_ext.data.rows import ABSENT
from iofm_ext.data.settings import EncodeSettings
from iofm_ext.data.spelling import MISSING_WORDS

_WIDE_KINDS = ("multi", "history", "knots", "vector")
_DESCRIBED_FACTS = ("knots", "mean", "deviation", "latest")
_TILE_ROWS = 2_000
_MOST_LIST_SLOTS = 2**22  # of a block, once its lists are padded to the longest
_RULES = [
    "A cell's sense is its text, trimmed and in NFKC; but one of missing_words is '', yes and true "
    "are 1 and no and false 0 in any case, and text that spells a number, with the format's "
    "decimal mark, is that number. A fraction below 2^20 is rounded to float32.",
    "Make the cell a key, by the type of the field's format. 'text': the text, trimmed and in NFC; "
    "a null is ''. 'number': the same, but one of missing_words is '' and, if whole, 12.0 is 12. "
    "'normalised': its sense.",
    "If the key is values[i], the id is first_value_id + i.",
    "Else, if lenient, and values[i] alone among values and twins has the cell's sense, the id is "
    "first_value_id + i. With at most 256 values, compare words in lower case and without a "
    "closing period, with y and t as 1, and n and f as 0.",
    "Else the id is -1 if the key is ''. It is also -1 if the sense is '', none of values has that "
    "sense, lenient is true and buckets is 0.",
    "Else, if the sense is a number and edges is not null, the id is 1 + the count of edges <= it. "
    "This does not hold in a field of the kind 'number' that has buckets.",
    "Else, if buckets is not 0, the id is first_bucket_id + crc32(key as UTF-8 text) mod buckets.",
    "Else the id is 0.",
    "Kind 'date': the key is the field's part of the moment in UTC, as a number, or '' if there is "
    "none. Monday is weekday 1. The format's digits, if any, say how a number spells a moment. "
    "After the field's latest, [year, month], a year or month with the id 0 takes latest's id.",
    "Format 'measure': as 'number', without the format's prefix and suffix. H:MM:SS and M:SS are "
    "seconds.",
    "Kinds 'multi' and 'history': split the cell at the format's separator. Each item finds its id "
    "by the format's item; leave out those that find -1 or the id of the key ''. Each of the n "
    "others takes a slot, with the value 1 / sqrt(n).",
    "Kind 'knots': a number at the share f of the way from knots[i] to knots[i + 1] takes two "
    "slots, the id i + 1 with the value 1 - f and the id i + 2 with the value f. Beyond the first "
    "or last knot, it is that knot. Words and missing cells take one slot, as above.",
    "Kinds 'value' and 'vector': number i of n, from 0, has the id i + 1 and the value "
    "clip((number - mean[i]) / deviation[i], -100, 100) / sqrt(n). A missing number has no slot.",
    "Every other value is 1. Slots that a field does not need have the id -1.",
]


def stated_kinds(settings: EncodeSettings, block: Block) -> dict[str, str]:
    """The user's kinds, under the names that the table has for its columns."""
    header = Header(block.layout, block.place.origin)

    def named(name: str, kind: str) -> str:
        return block.layout[header.position(str(name), f"kind {kind!r}")]

    stated = {named(name, kind): kind for name, kind in settings.columns.items()}
    for name, kind in list(stated.items()):
        if kind.startswith("history:"):
            owner = named(kind.removeprefix("history:"), kind)
            stated[name] = f"history:{owner}"
            if (
                stated.setdefault(owner, "category") not in ("category", "hash")
                or owner not in block.columns
            ):
                raise ValueError(f"{name!r} is a history of {owner!r}, which must be a category")
    check_fields(sum(stated.get(name) != "ignore" for name in block.columns))
    return stated


class TableFeatures:
    """A coder for each column that is used."""

    CODERS: ClassVar[dict[str, type[Coder]]] = {
        **dict.fromkeys(("category", "hash"), Coder),
        **dict.fromkeys(("number", "bins", "knots"), NumberCoder),
        "value": ValueCoder,
        "vector": VectorCoder,
        "date": DateCoder,
        "multi": ListCoder,
        "history": HistoryCoder,
    }
    fieldless = False

    def __init__(self, settings: EncodeSettings, state: State | None = None) -> None:
        self._settings = settings
        self.coders: dict[str, Coder] = {}
        self._guesses = bool(state and state[0]["guesses"])  # as models of format 1 do
        self.empty: list[str] = list(state[0].get("empty", ())) if state else []  # and so ignored
        self.fields: list[Field] = []
        if state:
            for saved in json.loads(state[1]["coders"].tobytes()):
                coder = self._add(saved["column"], saved["kind"], format_from(saved["format"]))
                coder.facts = saved["facts"]
                for part, vocabulary in saved["vocabularies"].items():
                    coder.vocabularies[part] = Vocabulary(coder.key_format, **vocabulary)
            self._share()
            self._index()

    def _add(self, column: str, kind: str, format: Any, inferred: bool = False) -> Coder:
        self.coders[column] = self.CODERS[kind](column, kind, format, self._settings, inferred)
        return self.coders[column]

    def decide(self, samples: dict[str, Sample], stated: dict[str, str]) -> None:
        """Give each column its format and its coder."""
        for name, sample in samples.items():
            kind, format = decide(sample, stated.get(name))
            if kind != "ignore":
                coder = self._add(name, kind, format, name not in stated)
                if kind == "history":
                    coder.facts["of"] = stated[name].removeprefix("history:")
            elif sample.empty and name not in stated and not INDEX_NAME.fullmatch(name):
                self.empty.append(name)
        self._share()

    def _share(self) -> None:
        for coder in self.coders.values():
            if isinstance(coder, HistoryCoder):
                coder.share(self.coders[coder.facts["of"]])

    def state(self) -> State:
        saved = [
            {
                "column": coder.column,
                "kind": coder.kind,
                "format": format_state(coder.format),
                "facts": coder.facts,
                "vocabularies": {
                    part: v.state()
                    for part, v in coder.vocabularies.items()
                    if coder.kind != "history"
                },
            }
            for coder in self.coders.values()
        ]
        return {"guesses": self._guesses, "empty": self.empty}, {"coders": packed(saved)}

    def observe(self, block: Block, training: np.ndarray, labels: np.ndarray) -> None:
        start = 0
        for part in self.parts(block):
            rows = slice(start, start := start + part.size)
            weights = training[rows].astype(np.float64)
            for name, coder in self.coders.items():
                coder.observe(part.columns[name], weights, labels[rows])

    def finish(self) -> None:
        for coder in self.coders.values():
            coder.finish()
        self.coders = {name: coder for name, coder in self.coders.items() if coder.vocabularies}
        self._index()
        check_fields(len(self.fields))
        if not self.fields:
            raise ValueError(
                "no column can be used: each is empty, ignored, or differs in every row"
            )

    def _index(self) -> None:
        coders = self.coders.values()
        self._parts = [(coder, part) for coder in coders for part in coder.vocabularies]
        columns = [coder.column for coder, _ in self._parts]
        self.fields = [
            replace(field, shares=columns.index(coder.facts["of"]))
            if "of" in coder.facts
            else field
            for coder in coders
            for field in coder.fields()
        ]
        self.multi_valued = any(coder.kind in _WIDE_KINDS for coder in coders)
        self.has_values = self.multi_valued or any(coder.kind == "value" for coder in coders)

    def parts(self, block: Block) -> Iterable[Block]:
        """The block, cut up if a long cell would pad a great many rows."""
        if block.entries is not None:
            raise ValueError(f"{block.place.origin} holds libFM rows, but the model takes a table")
        if self._guesses:
            guess_spellings(block, [name for name, c in self.coders.items() if c.kind == "date"])
        if block.size * MAX_VECTOR_LENGTH <= _MOST_LIST_SLOTS:
            return [block]
        given = self.coders.keys() & block.columns
        slots = sum(self.coders[name].slots(block.columns[name]) for name in given)
        size = _MOST_LIST_SLOTS // max(slots, 1)
        return [block] if block.size <= size else block.parts(size)

    def encode(self, block: Block) -> Slots:
        encoded = []
        for coder in self.coders.values():
            if (column := block.columns.get(coder.column)) is not None:
                encoded += coder.encode(column)
            else:
                encoded += [(np.full(block.size, ABSENT, np.int32), None)] * len(coder.vocabularies)
        widths = tuple(ids.size // block.size for ids, _ in encoded)
        ids = _side_by_side([ids for ids, _ in encoded])
        if not self.has_values:
            return ids, None, widths
        values = [(i != ABSENT).astype(np.float32) if v is None else v for i, v in encoded]
        return ids, _side_by_side(values), widths

    def feature_name(self, field: int, id: int) -> str:
        coder, part = self._parts[field]
        return coder.feature_name(part, id)

    def magnitudes(self) -> dict[int, np.ndarray]:
        """By field, for those of numbers."""
        coders = enumerate(coder for coder, _ in self._parts)
        return {n: coder.magnitudes() for n, coder in coders if isinstance(coder, NumberCoder)}

    def describe(self) -> dict[str, Any]:
        fields = [
            {
                "column": coder.column,
                "kind": coder.kind,
                **({"part": part} if part else {}),
                "format": format_state(coder.format),
                **{k: coder.facts[k] for k in _DESCRIBED_FACTS if k in coder.facts},
                **coder.vocabularies[part].describe(),
            }
            for coder, part in self._parts
        ]
        return {
            "input": "table",
            "rules": _RULES,
            "missing_words": sorted(MISSING_WORDS),
            "fields": fields,
        }


def _side_by_side(fields: list[np.ndarray]) -> np.ndarray:
    """[rows, slots], transposed a cacheful at a time: far quicker than writing column by column."""
    lines = [line for field in fields for line in ((field,) if field.ndim == 1 else field.T)]
    table = np.empty((len(lines[0]), len(lines)), lines[0].dtype)
    for start in range(0, len(table), _TILE_ROWS):
        tile = slice(start, start + _TILE_ROWS)
        table[tile] = np.array([line[tile] for line in lines]).T
    return table
