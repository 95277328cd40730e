"""The fitted encoder: raw rows in, `Rows` out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from iofm_ext.data.cells.inference import format_state
from iofm_ext.data.encode.features import Field, State
from iofm_ext.data.encode.sparse import SparseFeatures
from iofm_ext.data.encode.table import TableFeatures
from iofm_ext.data.encode.targets import Targets
from iofm_ext.data.limits import MAX_PADDED_SLOTS
from iofm_ext.data.read.blocks import Block
from iofm_ext.data.read.opening import open_source
from iofm_ext.data.read.source import Request
from iofm_ext.data.rows import ABSENT, Rows, is_mostly_padding
from iofm_ext.data.settings import EncodeSettings

_OPTIONAL_ROLES = ("weight", "group", "time")


@dataclass
class Encoder:
    """Made by `prepare`. Its methods take whatever `open_source` takes."""

    settings: EncodeSettings  # with the names that the roles' columns really had
    features: TableFeatures | SparseFeatures
    targets: Targets
    layout: list[str] = field(default_factory=list)  # every column of the training table
    named: bool = True  # whether that table named its columns
    supplied: list[str] = field(default_factory=list)  # columns that a recommender fills in itself

    @property
    def fields(self) -> list[Field]:
        return self.features.fields

    @property
    def field_names(self) -> list[str]:
        return [field.name for field in self.fields]

    @property
    def field_dims(self) -> list[int]:
        return [field.size for field in self.fields]

    @property
    def table_of(self) -> list[int] | None:
        """For each field, the one whose table it uses; None if each has its own."""
        owners = [n if f.shares is None else f.shares for n, f in enumerate(self.fields)]
        return owners if len(set(owners)) < len(owners) else None

    @property
    def matrix_width(self) -> int | None:
        """The columns of the sparse matrix that it was fitted on, if it was."""
        return self.features.width if isinstance(self.features, SparseFeatures) else None

    @property
    def fieldless(self) -> bool:
        return self.features.fieldless

    @property
    def columns(self) -> list[str]:
        """The columns that a table must have to be scored."""
        return list(dict.fromkeys(f.column for f in self.fields if f.column is not None))

    @property
    def ignored(self) -> list[str]:
        used = {*self.columns, self.settings.label, self.settings.weight, ""}
        return [name for name in self.layout if name not in used]

    @property
    def classes(self) -> list[Any] | None:
        """[negative, positive] as the training data spelt them; None unless the task is binary."""
        return list(self.targets.classes) or None

    @property
    def label_origin(self) -> float:
        """What was subtracted from the labels of a regression, so that they survive float32."""
        return self.targets.origin

    @property
    def has_values(self) -> bool:
        """Whether rows like those of training come with values other than 1."""
        return self.features.has_values

    @property
    def multi_valued(self) -> bool:
        """Whether rows like those of training have several values in a field."""
        return self.features.multi_valued

    def magnitudes(self) -> dict[int, np.ndarray]:
        """For each field of numbers, the size of each id's; NaN for a word."""
        return self.features.magnitudes() if isinstance(self.features, TableFeatures) else {}

    @cached_property
    def _scoring(self) -> Request:
        label, weight = self.settings.label, self.settings.weight
        layouts = [
            [name for name in self.layout if name not in left_out]
            for left_out in ((), (label,), (label, weight))
        ]
        if isinstance(self.features, SparseFeatures):
            return Request([], named=self.named, entries=True)
        gappy = [
            name
            for name, coder in self.features.coders.items()
            if any(vocabulary.missing_id != ABSENT for vocabulary in coder.vocabularies.values())
        ]
        request = Request(self.columns, gappy=gappy, layouts=layouts, named=self.named)
        if self.supplied:  # a recommender does without any of the context
            given = [name for name in self.columns if name not in self.supplied]
            roles = {"user": self.settings.user, "item": self.settings.item}
            return replace(request, columns=given, roles=roles, partial=True)
        return request

    def request(self, labelled: bool) -> Request:
        """What to read from a source."""
        if not labelled:
            return self._scoring
        roles, optional = requested_roles(self.settings), frozenset(_OPTIONAL_ROLES)
        return replace(self._scoring, roles=roles, optional=optional)

    def encode_block(self, block: Block, labelled: bool = False) -> Iterator[Rows]:
        features = self.features
        for part in features.parts(block) if isinstance(features, TableFeatures) else [block]:
            ids, values, widths = features.encode(part)
            arrays = self.targets.encode(part) if labelled else {}
            if values is not None:
                arrays["values"] = values
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
            yield Rows(torch.from_numpy(ids), widths=widths, fieldless=self.fieldless, **tensors)

    def stream(self, data: Any, labelled: bool = False) -> Iterator[Rows]:
        """The rows in input order, a block at a time, in constant memory.

        `labelled` reads labels too, and weights and groups where the data has them.
        """
        for block in open_source(data).blocks(self.request(labelled)):
            yield from self.encode_block(block, labelled)

    def stream_with(self, data: Any, kept: Sequence[str]) -> Iterator[tuple[Rows, dict[str, Any]]]:
        """`stream` for files, with some of their columns as they were written, as Arrow arrays."""
        for block in open_source(data).blocks(replace(self._scoring, kept=kept)):
            if missing := [name for name in kept if name not in block.kept]:
                raise ValueError(f"{block.place.origin} has no column {missing[0]!r} to keep")
            start = 0
            for rows in self.encode_block(block):
                part = slice(start, start := start + len(rows))
                yield rows, {name: cells[part] for name, cells in block.kept.items()}

    def encode(self, data: Any, labelled: bool = False) -> Rows:
        """All that `stream` yields, as one."""
        return self.joined(list(self.stream(data, labelled)), labelled)

    def joined(self, parts: list[Rows], labelled: bool) -> Rows:
        """Encoded blocks as one, unless that would be gigabytes of padding."""
        if len(parts) > 1 and is_mostly_padding(parts, MAX_PADDED_SLOTS):
            widths = np.max([part.widths for part in parts], 0)
            raise ValueError(
                f"a cell of {self.field_names[widths.argmax()]!r} has {widths.max():,} values, "
                f"and {sum(map(len, parts)):,} rows padded to that length pass the limit of "
                f"{MAX_PADDED_SLOTS:,} slots: shorten the longest cells, or use fewer rows for "
                "validation, explain or rank"
            )
        if parts:
            return Rows.concat(parts)
        ids = torch.empty((0, len(self.fields)), dtype=torch.int32)
        return Rows(ids, labels=torch.empty(0) if labelled else None, fieldless=self.fieldless)

    def encode_part(self, data: Any) -> tuple[Rows, list[bool]]:
        """Rows that may lack columns, whose fields are then absent; and which fields were given."""
        parts: list[Rows] = []
        given: set[str] = set()
        for block in open_source(data).blocks(replace(self._scoring, partial=True)):
            parts += self.encode_block(block)
            given.update(block.columns)
        rows = self.joined(parts, labelled=False)
        if isinstance(self.features, SparseFeatures):
            return rows, (_per_field(rows, lowest=0) > 0).tolist()
        return rows, [field.column in given for field in self.fields]

    def feature_name(self, field: int, id: int) -> str:
        """The value that an id stands for, such as "mobile", "[10, 20)" or "(unknown)"."""
        if not -1 <= id < self.fields[field].size:
            raise ValueError(f"field {self.fields[field].name!r} has no id {id}")
        return "(absent)" if id < 0 else self.features.feature_name(field, id)

    def formats(self) -> dict[str, dict[str, Any]]:
        """How each column's cells are read, as plain JSON."""
        coders = self.features.coders if isinstance(self.features, TableFeatures) else {}
        return {name: format_state(coder.format) for name, coder in coders.items()}

    def schema(self) -> str:
        """A table of the fields, for printing."""
        lines = [("field", "kind", "ids", "first values")]
        for number, f in enumerate(self.fields):
            first = f.first_known if f.first_known < f.size else 1
            shown = [self.feature_name(number, id) for id in range(first, min(first + 3, f.size))]
            lines.append((f.name, f.kind, f"{f.size:,}", ", ".join(text[:20] for text in shown)))
        lines += [(name, "ignore", "", "") for name in self.ignored]
        if self.classes:  # of "click" and "skip", the positive one is not what one would expect
            label = self.settings.label or "label"
            lines.append((label, "label", "", f"positive: {self.classes[1]}"))
        lines = [(printable(name), kind, ids, printable(text)) for name, kind, ids, text in lines]
        a, b, c = (max(len(line[n]) for line in lines) for n in range(3))
        return "\n".join(f"{w:{a}}  {x:{b}}  {y:>{c}}  {z}".rstrip() for w, x, y, z in lines)

    def describe(self) -> dict[str, Any]:
        """Plain JSON from which a program in any language can encode raw values."""
        description = self.features.describe()
        for entry, f in zip(description["fields"], self.fields, strict=True):
            entry.update(name=f.name, size=f.size)
        return {**description, "fieldless": self.fieldless, "classes": self.classes}

    def state(self) -> State:
        """JSON and arrays, from which `from_state` rebuilds this encoder."""
        features, arrays = self.features.state()
        header = {
            "input": "table" if isinstance(self.features, TableFeatures) else "sparse",
            "settings": asdict(self.settings),
            "targets": asdict(self.targets),
            "layout": list(self.layout),
            "named": self.named,
            "supplied": list(self.supplied),
            "features": features,
        }
        return header, arrays

    @classmethod
    def from_state(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Encoder:
        try:
            settings = EncodeSettings(**header["settings"])
            kind = TableFeatures if header["input"] == "table" else SparseFeatures
            features = kind(settings, (header["features"], arrays))
            table = header["layout"], header["named"], header.get("supplied", [])
            return cls(settings, features, Targets(**header["targets"]), *table)
        except (LookupError, TypeError) as error:
            raise ValueError(f"the saved encoder is damaged or too new: {error!r}") from None


def requested_roles(settings: EncodeSettings) -> dict[str, str | None]:
    """The label, whose column is looked for if it has no name, and the named roles beside it."""
    names = {role: getattr(settings, role) for role in ("label", *_OPTIONAL_ROLES)}
    return {"label": None} | {role: str(name) for role, name in names.items() if name is not None}


def printable(text: str) -> str:
    """Text that cannot break a line or steer a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _per_field(rows: Rows, lowest: int | np.ndarray) -> np.ndarray:
    """For each field, how many of the rows' ids are at least its `lowest`."""
    widths = np.array(rows.widths)
    floor = np.repeat(np.broadcast_to(lowest, widths.shape), widths).astype(np.int32)
    per_slot = (rows.ids.cpu().numpy() >= floor).sum(0)
    return np.add.reduceat(per_slot, widths.cumsum() - widths)


class UnknownTally:
    """Counts, over any number of `Rows`, the values that training saw too seldom or never."""

    def __init__(self, encoder: Encoder) -> None:
        self._names = encoder.field_names
        self._first_known = np.array([field.first_known for field in encoder.fields])
        self._present = np.zeros(len(self._names), np.int64)
        self._known = np.zeros(len(self._names), np.int64)

    def add(self, rows: Rows) -> None:
        self._present += _per_field(rows, 0)
        self._known += _per_field(rows, self._first_known)

    def shares(self) -> dict[str, float]:
        """For each field, the share of its values that were unknown."""
        shares = (self._present - self._known) / np.maximum(self._present, 1)
        return dict(zip(self._names, shares.tolist(), strict=True))
