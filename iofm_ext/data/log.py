"""A log of positives and a table of items, read into one encoder and a catalogue.

The fields are the user, the item, the log's other columns, the items' columns and the history.
"""

import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from iofm_ext.data.catalogue import ITEM, USER, Catalogue
from iofm_ext.data.cells.sample import Sample, samples_of
from iofm_ext.data.encode.table import TableFeatures, stated_kinds
from iofm_ext.data.encode.targets import Targets, group_codes
from iofm_ext.data.encoder import Encoder
from iofm_ext.data.fitting import growing_copy, new_columns, warn_of_unused
from iofm_ext.data.read.blocks import Block
from iofm_ext.data.read.opening import open_source
from iofm_ext.data.read.source import Request, Source
from iofm_ext.data.rows import ABSENT, Rows
from iofm_ext.data.settings import EncodeSettings
from iofm_ext.data.spelling import MISSING

HISTORY = "(history)"
_INTEGER = re.compile(r"0|-?[1-9]\d{0,19}", re.ASCII)


class Log(NamedTuple):
    encoder: Encoder
    rows: Rows  # the item's features and the history are absent
    times: np.ndarray
    catalogue: Catalogue  # with every id, but only the events of earlier logs


class Wanted(NamedTuple):
    """Rows to be predicted, with codes that tell apart even the ids that the model lacks."""

    rows: Rows
    users: np.ndarray
    items: np.ndarray


def read_log(
    source: Source,
    items: Source | None,
    settings: EncodeSettings,
    earlier: tuple[Encoder, Catalogue] | None = None,
) -> Log:
    """With `earlier`, copies of those grow, and every id stays."""
    roles = {r: n for r in ("user", "item", "time", "weight") if (n := getattr(settings, r))}
    if earlier:
        encoder, known = growing_copy(earlier[0], settings), earlier[1]
        if known.timed != ("time" in roles):
            raise ValueError("the earlier log had no times, so a newer one cannot have them")
        request = replace(encoder.request(labelled=False), roles=dict(roles), partial=False)
        blocks = _tables(source, request, "the log")
        for role, name in zip(("user", "item"), encoder.columns, strict=False):
            if blocks[0].roles[role].name != blocks[0].columns[name].name:
                raise ValueError(f"the earlier model's {role} is {name!r}, not {roles[role]!r}")
        columns = [
            encoder.columns[ITEM],
            *(c for c in encoder.supplied[:-1] if c in encoder.columns),
        ]
        described = _tables(items, Request(columns, named=True), "the table of items")
        new = (name for b in (*blocks, *described) for name in new_columns(encoder, b))
        warn_of_unused(dict.fromkeys(name for name in new if name not in encoder.supplied))
    else:
        blocks = _tables(source, Request(roles=dict(roles)), "the log")
        item = str(blocks[0].role_names["item"])
        described = _tables(items, Request(roles={"item": item}, named=True), "the table of items")
        for block in described:  # which may spell the column's name in its own way
            block.columns[item] = block.columns.pop(block.roles["item"].name)
        encoder, known = _new_encoder(blocks, described, settings), None

    _fit(encoder, blocks, described)
    rows = encoder.joined([part for b in blocks for part in encoder.encode_block(b)], False)
    weights = None
    if "weight" in roles:
        weights = torch.from_numpy(np.concatenate([encoder.targets.weights(b) for b in blocks]))
    rows = replace(rows, labels=torch.ones(len(rows)), weights=weights)
    timed = "time" in roles
    times = np.concatenate([_times(encoder, b) if timed else np.zeros(b.size) for b in blocks])

    features = _item_rows(encoder, described, known)
    _warn_of_undescribed(encoder, rows, features)
    starts = np.zeros(encoder.field_dims[USER] + 1, np.int64)
    integers = _are_integers(encoder, blocks)
    if known is None:
        catalogue = Catalogue(features, starts, np.empty(0, np.int32), np.empty(0), timed, integers)
    else:
        starts = np.pad(known.starts, (0, len(starts) - len(known.starts)), "edge")
        integers &= known.integer_ids
        catalogue = replace(
            known, items=features, starts=starts, integer_ids=integers, half_life=None
        )
    return Log(encoder, rows, times, catalogue)


def read_wanted(encoder: Encoder, data: Any) -> Wanted:
    blocks = _tables(open_source(data), encoder.request(labelled=False), "the log to evaluate on")
    rows = encoder.joined([part for b in blocks for part in encoder.encode_block(b)], False)
    rows, codes = replace(rows, labels=torch.ones(len(rows))), []
    for role, slot in (("user", USER), ("item", ITEM)):
        ids = rows.ids[:, slot].numpy()
        hashes = np.concatenate([group_codes(block.roles[role]) for block in blocks])
        codes.append(np.where(ids > 0, ids, hashes))
    return Wanted(rows, *codes)


def item_names(encoder: Encoder) -> list[str]:
    """By id from 1, as the log wrote them."""
    return list(map(str, _coders(encoder)[encoder.columns[ITEM]].vocabularies[""].values))


def item_fields(encoder: Encoder) -> list[int]:
    """The item's, and those of its features."""
    features = encoder.supplied[:-1]
    return [ITEM, *(n for n, field in enumerate(encoder.fields) if field.column in features)]


def _coders(encoder: Encoder) -> dict[str, Any]:
    assert isinstance(encoder.features, TableFeatures)
    return encoder.features.coders


def _tables(source: Source | None, request: Request, what: str) -> list[Block]:
    if source is None:
        return []
    if not (blocks := list(source.blocks(request))):
        raise ValueError(f"{what} has no rows")
    if blocks[0].entries is not None:
        raise ValueError(f"{what} must be a table with columns, not libFM rows")
    return blocks


def _new_encoder(blocks: list[Block], described: list[Block], settings: EncodeSettings) -> Encoder:
    first = blocks[0]
    names: dict[str, Any] = first.role_names
    if len(set(names.values())) < len(names):
        raise ValueError(f"the {', '.join(names)} must be different columns")
    settings, user, item = replace(settings, **names), names["user"], names["item"]
    features = [name for block in described[:1] for name in block.columns if name != item]
    if taken := set(features) & set(names.values()):
        raise ValueError(f"the table of items has a column {taken.pop()!r}, as the log has")
    for block in blocks:  # a log that was joined with the items has their columns too
        block.columns = {k: column for k, column in block.columns.items() if k not in features}

    layout = list(dict.fromkeys([*first.layout, *features]))
    columns = {k: v for block in (first, *described[:1]) for k, v in block.columns.items()}
    stated = stated_kinds(settings, replace(first, layout=layout, columns=columns))
    for name in (user, item):
        if stated.setdefault(name, "category") != "category":
            raise ValueError(
                f"column {name!r} holds the ids to recommend by: it must be a category"
            )
    if settings.time:
        stated.setdefault(settings.time, "ignore")
    ignored = {name for name, kind in stated.items() if kind == "ignore"}
    found, roles = samples_of([*blocks, *described], ignored)
    samples = {user: found[user], item: found[item]} | found | {HISTORY: Sample(HISTORY)}
    table, targets = TableFeatures(settings), Targets(settings.task)
    table.decide(samples, stated | {HISTORY: f"history:{item}"})
    for name in (user, item):
        table.coders[name].facts |= {"min_count": 1, "exact": True}
    targets.decide(roles)
    return Encoder(settings, table, targets, list(first.layout), first.named, [*features, HISTORY])


def _fit(encoder: Encoder, blocks: list[Block], described: list[Block]) -> None:
    coders = _coders(encoder)
    ids = list(coders)[: ITEM + 1]

    def observe(block: Block, names: Iterable[str]) -> None:
        ones = np.ones(block.size)
        for name in coders.keys() & block.columns.keys() & set(names):
            column = block.columns[name]
            if name in ids and MISSING in (keys := coders[name].format.keys(column)):
                raise column.error(keys.index(MISSING), None)
            coders[name].observe(column, ones, ones)

    for block in blocks:
        observe(block, coders)
    for block in described:
        observe(block, coders.keys() - ids)
    encoder.features.finish()
    for block in described:  # only now, so that a retyped table finds the log's items
        observe(block, ids)
    encoder.features.finish()
    for name in ids:
        if coders[name].vocabularies[""].buckets:
            most = encoder.settings.max_categories
            raise ValueError(f"column {name!r} has more ids than max_categories, {most:,}")


def _times(encoder: Encoder, block: Block) -> np.ndarray:
    times = encoder.targets.times(block)
    if np.isnan(times).any():
        where = (
            f"{block.place.of(int(np.isnan(times).argmax()))}, column {block.roles['time'].name!r}"
        )
        raise ValueError(f"{where}: the time is missing, or is no date or number")
    return times


def _item_rows(encoder: Encoder, described: list[Block], known: Catalogue | None) -> Rows:
    """An item that is not described keeps the features that it had, if any."""
    size = encoder.field_dims[ITEM]
    ids = torch.full((size, len(encoder.fields)), ABSENT, dtype=torch.int32)
    ids[:, ITEM] = torch.arange(size)
    parts = [Rows(ids).with_values(), *([known.items] if known else [])]
    listed = np.zeros(size, bool)
    for block in described:
        own = list(encoder.encode_block(block))
        found = np.concatenate([rows.ids[:, ITEM].numpy() for rows in own])
        again = np.ones(len(found), bool)
        again[np.unique(found, return_index=True)[1]] = False
        if (again := again | listed[found]).any():
            column, row = block.columns[encoder.columns[ITEM]], int(again.argmax())
            raise ValueError(
                f"{block.place.of(row)}, column {column.name!r}: the item "
                f"{column.cells_by_row()[row]!r} is listed twice"
            )
        listed[found] = True
        parts += own
    rows = encoder.joined(parts, labelled=False)
    latest = np.zeros(size, np.int64)
    np.maximum.at(latest, rows.ids[:, ITEM].numpy(), np.arange(len(rows)))
    return rows.take(torch.from_numpy(latest))


def _warn_of_undescribed(encoder: Encoder, rows: Rows, features: Rows) -> None:
    logged = rows.ids[:, ITEM].unique()
    bare = logged[(features.ids[logged] != ABSENT).sum(1) == 1]
    if len(bare) and len(item_fields(encoder)) > 1:
        warnings.warn(
            f"{len(bare):,} of the log's {len(logged):,} items have no features, such as "
            f"{encoder.feature_name(ITEM, int(bare[0]))!r}: only the table of items gives those",
            stacklevel=3,
        )


def as_integers(ids: Sequence[Any]) -> np.ndarray:
    """NumPy alone makes floats of hashes on both sides of 2^63."""
    numbers = list(map(int, ids))
    for kind in (np.int64, np.uint64):
        with suppress(OverflowError):
            return np.array(numbers, kind)
    return np.array(numbers, object)


def _are_integers(encoder: Encoder, blocks: Iterable[Block]) -> bool:
    """Text in a frame stays text. In a text file, it is what pandas would make it."""
    for block in blocks:
        column = block.roles["item"]
        if column.place.reading.separator is None and isinstance(column.raw(0), str):
            return False
    return all(map(_INTEGER.fullmatch, item_names(encoder)))
