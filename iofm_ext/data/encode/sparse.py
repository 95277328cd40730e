"""Ids and fields for libFM, libsvm and libffm entries, and for sparse matrices.

The passes over all entries are in csrc/cpu/entries/encoder.cpp.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from iofm_ext.data.encode.features import UNKNOWN, UNKNOWN_NAME, Field, Slots, State
from iofm_ext.data.encode.units import LARGEST_VALUE, Units
from iofm_ext.data.limits import MAX_FIELDS, MAX_INDEX, check_fields
from iofm_ext.data.read.blocks import Block, Entries, positions_within
from iofm_ext.data.read.libfm import read_field_groups
from iofm_ext.data.settings import EncodeSettings
from iofm_ext.ops.native import load

_PER_FIELD = MAX_INDEX + 1  # a libffm feature's key is its field and its index in one int64
_SPARE_FIELDS = 1.25  # index ranges count as fields if the fullest row fills nearly all of them
_ARRAYS = ("keys", "field_of", "id_of", "scales", "field_numbers")


class _Tally(NamedTuple):
    """What the training rows have shown of each feature."""

    keys: np.ndarray
    counts: np.ndarray
    first: np.ndarray  # its lowest and highest position in a row; once there are fields, its field
    last: np.ndarray
    reach: np.ndarray  # 1 more than the highest index, up to its own, that shares a row with it
    largest: np.ndarray  # absolute value


class SparseFeatures:
    """A sorted table of the features seen in training, with each one's field, id and scale.

    `layout` says where the fields come from: "libffm", "groups" (the group file), "positions" (each
    index keeps to one place in its rows), "ranges" (of indexes), or "none".
    """

    def __init__(self, settings: EncodeSettings, state: State | None = None) -> None:
        self._settings = settings
        self._lengths: set[int] = set()
        self._units = Units()
        self.fields: list[Field] = []
        header: dict[str, Any] = state[0] if state else {}
        self.layout: str = header.get("layout", "")
        self.has_values: bool = header.get("has_values", False)
        self.multi_valued: bool = header.get("multi_valued", False)
        self.width: int | None = header.get("width")  # of the matrix that it was trained on
        # Format 1 scales by the largest value, clips none, and gives every unseen index a field.
        self.guarded: bool = header.get("guarded", not state)
        empty = np.empty(0, np.int64)
        arrays = [state[1][name] if state else empty for name in _ARRAYS]
        self.keys, self.field_of, self.id_of, self.scales, self.field_numbers = arrays
        self._groups = empty
        if state:
            self._index()
        elif settings.field_groups is not None:
            self._groups = read_field_groups(settings.field_groups)

    @property
    def fieldless(self) -> bool:
        return self.layout == "none"

    def state(self) -> State:
        names = ("layout", "has_values", "multi_valued", "width", "guarded")
        header = {name: getattr(self, name) for name in names}
        return header, {name: getattr(self, name) for name in _ARRAYS}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lookup"}

    @cached_property
    def _tally(self) -> Any:
        return load("_iofm_cpu").Tally()

    @cached_property
    def _lookup(self) -> Any:
        """Without the unknown features, unless nothing else tells their field."""
        held = (self.id_of != UNKNOWN) | (self.layout not in ("libffm", "none"))
        return load("_iofm_cpu").Lookup(self.keys[held], self.field_of[held], self.id_of[held])

    def _entries(self, block: Block) -> Entries:
        entries = block.entries
        if entries is None:
            raise ValueError(f"{block.place.origin} is a table, but the model takes libFM rows")
        if not self.fields:
            self.width = entries.width
        if self.width and entries.width and entries.width != self.width:
            raise ValueError(
                f"X has {entries.width} features, but the model is expecting {self.width} "
                "features as input"
            )
        if len(entries.indexes):
            form = "libFM" if entries.fields is None else "libffm"
            self.layout = self.layout or form
            if (form == "libffm") != (self.layout == "libffm"):
                raise ValueError(f"{block.place.of(0)}: this is {form}, unlike the training rows")
        return entries

    def observe(self, block: Block, training: np.ndarray, labels: np.ndarray) -> None:
        entries = self._entries(block)
        lengths, values, stated = entries.lengths, entries.values, entries.fields
        places = self._locate(entries)[0] if self.fields else None
        infers = not self.fields and stated is None and not len(self._groups)
        self._tally.add(lengths, training, entries.indexes, stated, values, places, infers)
        self._units.add(entries, training)
        self.has_values |= values is not None and bool(((values != 1) & (values != 0)).any())
        self.multi_valued = self.multi_valued or self._repeats_a_field(entries)
        self._lengths.update(np.unique(lengths[training]).tolist())

    def _repeats_a_field(self, entries: Entries) -> bool:
        """Only stated fields can repeat: inferred ones are chosen so that none does."""
        fields = entries.fields
        if fields is None and len(self._groups):
            fields = self._groups.take(entries.indexes, mode="clip")
        return fields is not None and load("_iofm_cpu").repeats_a_field(entries.lengths, fields)

    def finish(self) -> None:
        arrays = self._tally.arrays()
        del self._tally
        by_key = np.argsort(arrays[0])
        tally = _Tally._make(array[by_key] for array in arrays)
        keys = tally.keys
        if not self.fields:
            self._lay_out(tally)
        # Features that the table lacks join it, as unknown; then the frequent ones get their ids.
        places = np.searchsorted(self.keys, keys)
        new = self.keys.take(places, mode="clip") != keys
        added = {"keys": keys, "field_of": tally.last, "id_of": keys * 0, "scales": keys * 0 + 1}
        for name, array in added.items():
            setattr(self, name, np.insert(getattr(self, name), places[new], array[new]))

        at = places + new.cumsum() - new
        due = (self.id_of[at] == UNKNOWN) & (tally.counts >= (self._settings.min_count or 1))
        largest = tally.largest
        units = self._units.of(keys, largest) if self.guarded else np.maximum(largest, 1)
        self.scales[at[due]], self._units = 1 / units[due], Units()
        at = at[due][np.argsort(self.field_of[at[due]], kind="stable")]
        counts = np.bincount(self.field_of[at], minlength=len(self.field_numbers))
        self.id_of[at] = self._sizes()[self.field_of[at]] + positions_within(counts)
        self._index()

    def _lay_out(self, tally: _Tally) -> None:
        if not len(keys := tally.keys):
            raise ValueError("the training rows have no features")
        if self.layout == "libffm":
            numbers = keys // _PER_FIELD
        elif self._settings.field_groups is not None:
            self.layout, numbers = "groups", self._groups
            if keys[-1] >= len(numbers):
                raise ValueError(
                    f"{self._settings.field_groups} has groups for {len(numbers):,} features, "
                    f"but the data has the index {keys[-1]}"
                )
            keys = np.arange(len(numbers))
        else:
            self.layout, numbers = _inferred_fields(tally, self._lengths)
        self.keys = keys
        self.field_numbers, self.field_of = np.unique(numbers, return_inverse=True)
        check_fields(len(self.field_numbers))
        self.id_of, self.scales = np.zeros(len(keys), np.int32), np.ones(len(keys), np.float32)

    def _sizes(self) -> np.ndarray:
        named = self.field_of[self.id_of != UNKNOWN]
        return np.bincount(named, minlength=len(self.field_numbers)) + 1

    def _index(self) -> None:
        names = ["features"] if self.fieldless else [f"field{n}" for n in self.field_numbers]
        kind = "no fields" if self.fieldless else f"by {self.layout}"
        sizes = self._sizes().tolist()
        self.fields = [Field(name, None, kind, n) for name, n in zip(names, sizes, strict=True)]
        self.scaled = bool((self.scales != 1).any())
        for derived in ("_lookup", "takes_unseen"):
            vars(self).pop(derived, None)
        # Each feature's place in the table, by field and id as in a model's. Id 0 has none.
        self._offsets = np.cumsum([0, *sizes])
        self._places = np.zeros(sum(sizes) + 1, np.int32)
        self._places[self._offsets[self.field_of] + self.id_of] = np.arange(len(self.keys))

    @property
    def value_bound(self) -> float:
        return LARGEST_VALUE if self.guarded else float(np.finfo(np.float32).max)

    @cached_property
    def takes_unseen(self) -> np.ndarray:
        """For each field. In one of a single feature, a new one would be taken for that."""
        return np.bincount(self.field_of) > 1

    def _locate(self, entries: Entries, strict: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's field (-1 if the model lacks it) and its id.

        If `strict`, an unseen index gets no field that its row fills already.
        """
        fields, ids = self._lookup.find(entries.indexes, entries.fields)
        if self.fieldless:
            return np.zeros_like(fields), ids
        unseen = fields < 0
        if entries.fields is not None:
            stated = entries.fields[unseen]
            at = np.searchsorted(self.field_numbers, stated)
            fields[unseen] = np.where(self.field_numbers.take(at, mode="clip") == stated, at, -1)
        elif unseen.any():
            below = np.searchsorted(self.keys, entries.indexes[unseen]) - 1
            fields[unseen] = self.field_of[np.maximum(below, 0)]
            free = _fill_free_fields(fields, unseen, entries.lengths, len(self.fields))
            if strict:
                found = fields[unseen]
                fields[unseen] = np.where(free & self.takes_unseen[found], found, -1)
        return fields, ids

    def encode(self, block: Block) -> Slots:
        entries = self._entries(block)
        fields, ids = self._locate(entries, self.guarded)
        values = entries.values
        if self.scaled:  # an unknown feature's scale is unknown too
            values = np.ones(len(ids), np.float32) if values is None else values
            scales = self.scales[self._places[self._offsets[fields] + ids]]
            with np.errstate(over="ignore"):
                known = (values * scales).clip(-self.value_bound, self.value_bound)
            values = np.where(ids == UNKNOWN, values.clip(-1, 1), known)
        fill_slots = load("_iofm_cpu").fill_slots
        ids, values, widths = fill_slots(entries.lengths, fields, ids, values, len(self.fields))
        return ids, values, tuple(widths)

    def _by_id(self, field: int) -> np.ndarray:
        """The table's rows for the ids 1, 2, ... of a field."""
        return self._places[self._offsets[field] + 1 : self._offsets[field + 1]]

    def feature_name(self, field: int, id: int) -> str:
        return str(self.keys[self._by_id(field)[id - 1]] & MAX_INDEX) if id else UNKNOWN_NAME

    def describe(self) -> dict[str, Any]:
        fields = [
            {
                "field": int(number),
                "indexes": (self.keys[self._by_id(field)] & MAX_INDEX).tolist(),
                "scales": self.scales[self._by_id(field)].tolist() if self.scaled else None,
                "rare": (
                    self.keys[(self.field_of == field) & (self.id_of == UNKNOWN)] & MAX_INDEX
                ).tolist(),
            }
            for field, number in enumerate(self.field_numbers)
        ]
        rules = [
            "The feature indexes[i] of a field has the id i + 1; any other has the id 0.",
            "Its value is multiplied by scales[i], if there are scales, and clipped to "
            "[-value_bound, value_bound]; an unknown feature's value is then clipped to [-1, 1].",
            "In libFM rows, indexes that no field has among its indexes or as rare go, in order, "
            "to the fields that the row's other indexes leave empty, if those are as many. Else "
            "each goes to the field of the nearest lower index that has one, or of the lowest.",
            "If guarded, such an index is then left out where the row's other indexes fill that "
            "field, or where the field has only one index, counting the rare ones.",
            "Slots without a feature have the id -1.",
        ]
        form = "libffm" if self.layout == "libffm" else "libfm"
        bounds = {"guarded": self.guarded, "value_bound": self.value_bound}
        return {"input": form, "rules": rules, **bounds, "fields": fields}


def _inferred_fields(tally: _Tally, lengths: set[int]) -> tuple[str, np.ndarray]:
    """The layout, and each index's field."""
    indexes, longest = tally.keys, max(lengths)
    if len(lengths) == 1 and longest <= MAX_FIELDS and (tally.last == tally.first).all():
        return "positions", tally.last.astype(np.int64)
    # The fewest ranges such that no row has two features in one: a range ends before the first
    # index that shares a row with one of its members.
    reach = np.maximum.accumulate(tally.reach).astype(np.int64) - 1
    starts = [0]
    while len(starts) <= min(_SPARE_FIELDS * longest, MAX_FIELDS):
        start = max(int(np.searchsorted(reach, indexes[starts[-1]])), starts[-1] + 1)
        if start == len(indexes):
            return "ranges", np.repeat(np.arange(len(starts)), np.diff([*starts, start]))
        starts.append(start)
    return "none", np.zeros(len(indexes), np.int64)


def _fill_free_fields(
    fields: np.ndarray, unseen: np.ndarray, lengths: np.ndarray, count: int
) -> np.ndarray:
    """Where a row has as many unseen features as empty fields, give it those, in order.

    That places a new index wherever it was numbered. Others stay with the nearest lower index.
    Returns whether each unseen feature's field was empty.
    """
    rows = np.repeat(np.arange(len(lengths)), lengths)
    free = np.ones((len(lengths), count), bool)
    free[rows[~unseen], fields[~unseen]] = False
    fits = free.sum(1) == np.bincount(rows[unseen], minlength=len(lengths))
    fields[unseen & fits[rows]] = np.nonzero(free[fits])[1]
    return free[rows[unseen], fields[unseen]]
