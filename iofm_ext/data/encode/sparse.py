"""Ids and fields for libFM, libsvm and libffm entries, and for sparse matrices."""

from typing import Any

import numpy as np

from iofm_ext.data.encode.features import UNKNOWN, UNKNOWN_NAME, Field, Slots, State
from iofm_ext.data.limits import MAX_FIELDS, MAX_INDEX, check_fields
from iofm_ext.data.read.blocks import Block, Entries, positions_within
from iofm_ext.data.read.libfm import read_field_groups
from iofm_ext.data.rows import ABSENT
from iofm_ext.data.settings import EncodeSettings

_PER_FIELD = MAX_INDEX + 1  # a libffm feature's key is its field and its index in one int64
_SPARE_FIELDS = 1.25  # index ranges count as fields if the fullest row fills nearly all of them
_ARRAYS = ("keys", "field_of", "id_of", "scales", "field_numbers")
# Lines of the tally: a feature's count; its highest and (negated) lowest position in a row, or its
# field; the highest lower index that shares a row with it; its largest absolute value.
_COUNT, _LAST, _MINUS_FIRST, _NEIGHBOUR, _LARGEST = range(5)


class SparseFeatures:
    """A sorted table of the features seen in training, with each one's field, id and scale.

    `layout` says where the fields come from: "libffm", "groups" (the group file), "positions" (each
    index keeps to one place in its rows), "ranges" (of indexes), or "none".
    """

    def __init__(self, settings: EncodeSettings, state: State | None = None) -> None:
        self._settings = settings
        self._tallies: list[tuple[np.ndarray, np.ndarray]] = []
        self._lengths: set[int] = set()
        self.fields: list[Field] = []
        header: dict[str, Any] = state[0] if state else {}
        self.layout: str = header.get("layout", "")
        self.has_values: bool = header.get("has_values", False)
        self.multi_valued: bool = header.get("multi_valued", False)
        self.width: int | None = header.get("width")  # of the matrix that it was trained on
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
        names = ("layout", "has_values", "multi_valued", "width")
        header = {name: getattr(self, name) for name in names}
        return header, {name: getattr(self, name) for name in _ARRAYS}

    def _entries(self, block: Block) -> tuple[Entries, np.ndarray]:
        """A block's entries and their keys."""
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
        if entries.fields is None:
            return entries, entries.indexes
        return entries, entries.fields * _PER_FIELD + entries.indexes

    def observe(self, block: Block, training: np.ndarray, labels: np.ndarray) -> None:
        entries, keys = self._entries(block)
        rows = np.repeat(np.arange(block.size), entries.lengths)
        within = positions_within(entries.lengths)
        places = self._locate(entries, keys)[0] if self.fields else within
        order = np.argsort(rows * _PER_FIELD + entries.indexes, kind="stable")
        neighbours = np.empty(len(keys))
        neighbours[order] = np.where(within > 0, np.roll(entries.indexes[order], 1), -1)
        lines = np.stack([np.ones(len(keys)), places, -places, neighbours, np.abs(entries.values)])
        kept = training[rows] & (places >= 0)
        self._tallies.append(_merged([(keys[kept], lines[:, kept])]))
        self.has_values |= bool(((entries.values != 1) & (entries.values != 0)).any())
        self.multi_valued |= self._repeats_a_field(entries, rows)
        self._lengths.update(np.unique(entries.lengths[training]).tolist())
        if sum(len(keys) for keys, _ in self._tallies) > 4 * len(self._tallies[0][0]):
            self._tallies = [_merged(self._tallies)]

    def _repeats_a_field(self, entries: Entries, rows: np.ndarray) -> bool:
        """Only stated fields can repeat: inferred ones are chosen so that none does."""
        fields = entries.fields
        if fields is None and len(self._groups):
            fields = self._groups.take(entries.indexes, mode="clip")
        return fields is not None and not np.diff(np.sort(rows * _PER_FIELD + fields)).all()

    def finish(self) -> None:
        keys, tally = _merged(self._tallies)
        self._tallies = []
        if not self.fields:
            self._lay_out(keys, tally)
        # Features that the table lacks join it, as unknown; then the frequent ones get their ids.
        new = ~np.isin(keys, self.keys)
        order = np.argsort(np.concatenate([self.keys, keys[new]]))
        added = {"keys": keys, "field_of": tally[_LAST], "id_of": keys * 0, "scales": keys * 0 + 1}
        for name, array in added.items():
            old = getattr(self, name)
            setattr(self, name, np.concatenate([old, array[new].astype(old.dtype)])[order])

        at = np.searchsorted(self.keys, keys)
        due = (self.id_of[at] == UNKNOWN) & (tally[_COUNT] >= (self._settings.min_count or 1))
        self.scales[at[due]] = 1 / np.maximum(tally[_LARGEST][due], 1)
        at = at[due][np.argsort(self.field_of[at[due]], kind="stable")]
        counts = np.bincount(self.field_of[at], minlength=len(self.field_numbers))
        self.id_of[at] = self._sizes()[self.field_of[at]] + positions_within(counts)
        self._index()

    def _lay_out(self, keys: np.ndarray, tally: np.ndarray) -> None:
        if not len(keys):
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
            self.layout, numbers = _inferred_fields(keys, tally, self._lengths)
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
        self._indexes_by_id: dict[int, np.ndarray] = {}
        self._scaled = bool((self.scales != 1).any())
        # Indexes are usually dense, and then a direct look-up is much quicker than a search.
        dense = self.keys[-1] < 8 * len(self.keys)
        self._direct = self._search(np.arange(self.keys[-1] + 1)) if dense else None

    def _search(self, keys: np.ndarray) -> np.ndarray:
        return np.maximum(np.searchsorted(self.keys, keys, "right") - 1, 0)

    def _locate(self, entries: Entries, keys: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each entry's field (-1 if the model lacks it), its id, and its row of the table."""
        at = self._search(keys) if self._direct is None else self._direct.take(keys, mode="clip")
        fields, ids, unseen = self.field_of[at], self.id_of[at], self.keys[at] != keys
        if unseen.any():
            ids[unseen] = UNKNOWN
            if entries.fields is not None:
                fields = np.searchsorted(self.field_numbers, entries.fields)
                fields[self.field_numbers.take(fields, mode="clip") != entries.fields] = -1
            elif not self.fieldless:
                _fill_free_fields(fields, unseen, entries.lengths, len(self.fields))
        return fields, ids, at

    def encode(self, block: Block) -> Slots:
        entries, keys = self._entries(block)
        fields, ids, at = self._locate(entries, keys)
        values = entries.values
        if self._scaled:  # an unknown feature's scale is unknown too
            values = np.where(ids == UNKNOWN, values.clip(-1, 1), values * self.scales[at])
        rows = np.repeat(np.arange(block.size), entries.lengths)
        present = (fields >= 0) & (values != 0)
        if not present.all():
            rows, fields, ids, values = (array[present] for array in (rows, fields, ids, values))

        count = len(self.fields)
        cells = rows * count + fields
        widths = np.ones(count, np.int64)
        slots = fields
        if (np.diff(cells) <= 0).any():
            order = np.argsort(cells, kind="stable")
            ranks = np.empty(len(cells), np.int64)
            ranks[order] = positions_within(np.unique(cells, return_counts=True)[1])
            np.maximum.at(widths, fields, ranks + 1)
            slots = (widths.cumsum() - widths)[fields] + ranks

        def packed(array: np.ndarray, filler: int) -> np.ndarray:
            table = np.full((block.size, widths.sum()), filler, array.dtype)
            table[rows, slots] = array
            return table

        all_ones = (values == 1).all()
        return packed(ids, ABSENT), None if all_ones else packed(values, 0), tuple(widths.tolist())

    def _by_id(self, field: int) -> np.ndarray:
        """The table's rows for the ids 1, 2, ... of a field."""
        if field not in self._indexes_by_id:
            at = np.flatnonzero((self.field_of == field) & (self.id_of != UNKNOWN))
            self._indexes_by_id[field] = at[np.argsort(self.id_of[at])]
        return self._indexes_by_id[field]

    def feature_name(self, field: int, id: int) -> str:
        if id == UNKNOWN:
            return UNKNOWN_NAME
        return str(self.keys[self._by_id(field)[id - 1]] & MAX_INDEX)

    def describe(self) -> dict[str, Any]:
        fields = [
            {
                "field": int(number),
                "indexes": (self.keys[self._by_id(field)] & MAX_INDEX).tolist(),
                "scales": self.scales[self._by_id(field)].tolist() if self._scaled else None,
            }
            for field, number in enumerate(self.field_numbers)
        ]
        rules = [
            "The feature indexes[i] of a field has the id i + 1; any other has the id 0.",
            "Its value is multiplied by scales[i], if there are scales; then an unknown feature's "
            "value is clipped to [-1, 1].",
            "Slots without a feature have the id -1.",
        ]
        return {
            "input": "libffm" if self.layout == "libffm" else "libfm",
            "rules": rules,
            "fields": fields,
        }


def _merged(tallies: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """One tally with each key once: counts add up, and the other lines keep their highest."""
    keys, at = np.unique(np.concatenate([keys for keys, _ in tallies]), return_inverse=True)
    lines = np.concatenate([lines for _, lines in tallies], axis=1)
    merged = np.full((len(lines), len(keys)), -np.inf)
    merged[_COUNT] = np.bincount(at, lines[_COUNT], len(keys))
    for line in (_LAST, _MINUS_FIRST, _NEIGHBOUR, _LARGEST):
        np.maximum.at(merged[line], at, lines[line])
    return keys, merged


def _inferred_fields(
    indexes: np.ndarray, tally: np.ndarray, lengths: set[int]
) -> tuple[str, np.ndarray]:
    """The layout, and each index's field."""
    longest = max(lengths)
    if len(lengths) == 1 and longest <= MAX_FIELDS and (tally[_LAST] == -tally[_MINUS_FIRST]).all():
        return "positions", tally[_LAST].astype(np.int64)
    # The fewest ranges such that no row has two features in one: a range ends before the first
    # index that shares a row with one of its members.
    reach = np.maximum.accumulate(tally[_NEIGHBOUR])
    starts = [0]
    while len(starts) <= min(_SPARE_FIELDS * longest, MAX_FIELDS):
        start = max(int(np.searchsorted(reach, indexes[starts[-1]])), starts[-1] + 1)
        if start == len(indexes):
            return "ranges", np.repeat(np.arange(len(starts)), np.diff([*starts, start]))
        starts.append(start)
    return "none", np.zeros(len(indexes), np.int64)


def _fill_free_fields(
    fields: np.ndarray, unseen: np.ndarray, lengths: np.ndarray, count: int
) -> None:
    """Where a row has as many unseen features as empty fields, give it those, in order.

    That places a new index wherever it was numbered. Others stay with the nearest lower index.
    """
    rows = np.repeat(np.arange(len(lengths)), lengths)
    free = np.ones((len(lengths), count), bool)
    free[rows[~unseen], fields[~unseen]] = False
    fits = free.sum(1) == np.bincount(rows[unseen], minlength=len(lengths))
    fields[unseen & fits[rows]] = np.nonzero(free[fits])[1]
