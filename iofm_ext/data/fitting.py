"""From raw data to an encoder, training rows and validation rows."""

import os
import tempfile
import warnings
from collections.abc import Collection, Iterable
from dataclasses import asdict, replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch

from iofm_ext.data.cache import RowCache
from iofm_ext.data.cells.inference import decide
from iofm_ext.data.cells.lists import Items
from iofm_ext.data.cells.sample import samples_of
from iofm_ext.data.cells.text import text_of
from iofm_ext.data.encode.sparse import SparseFeatures
from iofm_ext.data.encode.table import TableFeatures, stated_kinds
from iofm_ext.data.encode.targets import Targets
from iofm_ext.data.encoder import Encoder, requested_roles
from iofm_ext.data.format1_fitting import Format1HoldOut, Format1Table, Format1Targets
from iofm_ext.data.hold_out import HoldOut, Labelled
from iofm_ext.data.read.blocks import Block
from iofm_ext.data.read.opening import open_source
from iofm_ext.data.read.source import Request, Source
from iofm_ext.data.rows import Rows, is_mostly_padding
from iofm_ext.data.settings import EncodeSettings
from iofm_ext.data.spelling import MISSING_WORDS

_MOST_SLOTS_IN_MEMORY = 2**25  # of training rows that are mostly padding


def prepare(
    data: Any,
    settings: EncodeSettings | None = None,
    valid: Any = None,
    hold_out: float = 0.1,
    seed: int = 0,
    cache: str | os.PathLike[str] | None = None,
    encoder: Encoder | None = None,
    *,
    limits: tuple[float, float] | None = None,
    format1: bool = False,
) -> tuple[Encoder, Rows | RowCache, Rows | None]:
    """Fit an encoder on the training rows; return it, those rows and the validation rows.

    Without `valid`, the share `hold_out` of `data` is set aside first: the latest rows, whole
    groups, or some of each class. The validation rows are None if that would be only a handful.
    With `cache`, a folder, the data is streamed twice and the training rows stay on disk.
    They go to a temporary file too if a few long cells would pad all the others.
    With `encoder`, a copy of it grows by the new values, and keeps every id that it had.
    With `limits`, the encoded labels of `data` are capped there.
    With `format1`, the rows are those that a checkpoint of format 1 was trained on.
    """
    if not 0 <= hold_out < 1:
        raise ValueError(f"hold_out must be at least 0 and less than 1, not {hold_out}")
    source = open_source(data)
    table, holding = (Format1Table, Format1HoldOut) if format1 else (TableFeatures, HoldOut)
    growing = encoder is not None
    if encoder is None:
        settings = settings or EncodeSettings()
        request = Request(roles=requested_roles(settings))
        _refuse_long_cells(source, settings)
    else:
        earlier, encoder = requested_roles(encoder.settings), growing_copy(encoder, settings)
        settings, request = encoder.settings, encoder.request(labelled=True)
        renamed = {role for role, name in request.roles.items() if name != earlier.get(role)}
        request = replace(request, optional=request.optional - renamed - {"time"})

    blocks = list(source.blocks(request)) if cache is None else None
    encoder = encoder or _new_encoder(source, request, blocks, settings, table)
    if format1:
        encoder.targets = Format1Targets(**asdict(encoder.targets))
        if isinstance(encoder.features, SparseFeatures):
            encoder.features.guarded = False
    if growing and "time" in renamed:
        heads = blocks or source.blocks(replace(request, heads=True))
        encoder.targets.decide_time(samples_of(heads, encoder.columns)[1])

    def labelled(request: Request) -> Labelled:
        for block in source.blocks(request) if blocks is None else blocks:
            if not growing:
                encoder.targets.observe(block)
            yield block, encoder.targets.labels(block, fitting=not growing)

    share = 0.0 if valid is not None else hold_out
    size = sum(block.size for block in blocks) if blocks else source.estimate_rows() if share else 0
    # From a copy: an encoder keeps its first request, and this one has no fields yet.
    roles_alone = replace(replace(encoder).request(labelled=True), columns=[])
    chosen = holding(share, size, seed, encoder.targets, lambda: labelled(roles_alone))
    held_out: list[np.ndarray] = []  # a bit for each row
    unused = dict.fromkeys(filled_columns(encoder, source) if growing else ())
    for block, labels in labelled(request):
        held = chosen.of(block, labels)
        encoder.features.observe(block, ~held, labels.clip(*limits) if limits else labels)
        held_out.append(np.packbits(held))
        unused |= dict.fromkeys(new_columns(encoder, block))
    warn_of_unused(unused, growing)
    if not held_out:
        raise ValueError("the training data has no rows")
    if not growing:
        encoder.targets.finish(settings.positive)
    encoder.features.finish()

    # Each raw block is let go as soon as it has been encoded.
    again = source.blocks(request) if blocks is None else (blocks.pop(0) for _ in held_out)
    store = None if cache is None else RowCache(cache)
    train, held_rows = _encode(encoder, again, held_out, limits, store)
    if valid is not None and not len(held_rows := encoder.encode(valid, labelled=True)):
        raise ValueError("the validation data has no rows")
    if cache is not None and isinstance(encoder.features, TableFeatures):
        import pyarrow

        # Room for the model. The values that were kept pin the memory of all that were counted.
        state = encoder.state()
        del encoder
        pyarrow.default_memory_pool().release_unused()
        return Encoder.from_state(*state), train, held_rows
    return encoder, train, held_rows


def _refuse_long_cells(source: Source, settings: EncodeSettings) -> None:
    """At once, where the first rows show them, rather than when gigabytes of them are in memory."""
    try:
        if (head := source.glance()) is None:
            return
        stated = stated_kinds(settings, head)
        ignored = {name for name, kind in stated.items() if kind == "ignore"}
        samples = samples_of([head], ignored)[0]
    except (ValueError, TypeError):  # a few rows may lack a column; the full reading will tell
        return
    for name, sample in samples.items():
        if isinstance(format := decide(sample, stated.get(name))[1], Items):
            format.split(head.columns[name])


def _new_encoder(
    source: Source,
    request: Request,
    blocks: list[Block] | None,
    settings: EncodeSettings,
    table: type[TableFeatures],
) -> Encoder:
    """One with the columns' formats: by a sample of all `blocks`, or else of each file's first."""
    sampled = iter(source.blocks(replace(request, heads=True)) if blocks is None else blocks)
    if (first := next(sampled, None)) is None:
        raise ValueError("the training data has no rows")
    _check_settings(first, settings)
    stated = {} if first.entries is not None else stated_kinds(settings, first)
    ignored = {name for name, kind in stated.items() if kind == "ignore"}
    columns, roles = samples_of(chain([first], sampled), ignored)
    if blocks is None and any(sample.empty for sample in columns.values()):  # it may start late
        columns, roles = samples_of(source.blocks(request), ignored)
    targets = Targets(settings.task, list(settings.classes or ()))
    targets.decide(roles)
    if first.entries is not None:
        return Encoder(settings, SparseFeatures(settings), targets)
    names: dict[str, Any] = first.role_names
    features = table(settings := replace(settings, **names))
    features.decide(columns, stated)
    return Encoder(settings, features, targets, list(first.layout), first.named)


def _check_settings(block: Block, settings: EncodeSettings) -> None:
    if block.entries is not None:
        if settings.columns:
            raise ValueError("column kinds apply to tables; libFM rows have no columns")
        for role in ("weight", "group", "time"):
            if getattr(settings, role) is not None and role not in block.roles:
                raise ValueError(f"libFM rows have no column for the {role}")
    elif settings.field_groups is not None:
        raise ValueError("a group file applies to libFM rows; a table's fields are its columns")


def growing_copy(encoder: Encoder, settings: EncodeSettings | None) -> Encoder:
    """A copy to grow. Of new settings it takes only the columns that have roles."""
    header, arrays = encoder.state()
    if settings is not None:
        header["settings"].update({r: n for r, n in requested_roles(settings).items() if n})
    return Encoder.from_state(header, {name: array.copy() for name, array in arrays.items()})


def new_columns(encoder: Encoder, block: Block) -> list[str]:
    """Those of a table, or libffm's fields, that the first training data or file did not have."""
    if isinstance(features := encoder.features, SparseFeatures):
        fields = block.entries.fields if block.entries and features.fields else None
        new = () if fields is None else np.setdiff1d(fields, features.field_numbers)
        return [f"field{number}" for number in new]
    used = (column.name for column in (*block.columns.values(), *block.roles.values()))
    known = {*encoder.layout, *used, ""}
    return [name for name in block.layout if name not in known]


def filled_columns(encoder: Encoder, source: Source) -> list[str]:
    """Those that were empty in the first training data, and have values now."""
    if not (isinstance(encoder.features, TableFeatures) and encoder.features.empty):
        return []
    request = encoder.request(labelled=False)
    request = replace(request, columns=encoder.features.empty, partial=True, heads=True)
    blocks = source.blocks(request)
    return [k for b in blocks for k, c in b.columns.items() if any(map(_is_present, c.cells))]


def _is_present(cell: Any) -> bool:
    return isinstance(cell, dict) or text_of(cell) not in MISSING_WORDS


def warn_of_unused(columns: Collection[str], growing: bool = True) -> None:
    why = "The first file sets the columns, and lacks these"
    if growing:
        why = (
            "A model cannot gain a column when it is trained further, nor one that was empty; "
            "train a new one for that"
        )
    if columns:
        warnings.warn(f"not used: {', '.join(map(repr, columns))}. {why}", stacklevel=3)


def _encode(
    encoder: Encoder,
    blocks: Iterable[Block],
    held_out: list[np.ndarray],
    limits: tuple[float, float] | None,
    cache: RowCache | None,
) -> tuple[Rows | RowCache, Rows | None]:
    train: list[Rows] = []
    valid: list[Rows] = []
    for block, bits in zip_longest(blocks, held_out):
        if block is None or bits is None or len(bits) != (block.size + 7) // 8:
            raise ValueError("the training data changed while it was being read")
        held = torch.from_numpy(np.unpackbits(bits, count=block.size).view(bool))
        for rows in encoder.encode_block(block, labelled=True):
            if limits and rows.labels is not None:
                rows.labels.clamp_(*limits)
            these, held = held[: len(rows)], held[len(rows) :]
            if these.any():
                valid.append(rows.take(these.nonzero()[:, 0]).trimmed())
                rows = rows.take((~these).nonzero()[:, 0])
            (train if cache is None else cache).append(rows)
            if cache is None and is_mostly_padding(train, _MOST_SLOTS_IN_MEMORY):
                cache = RowCache(tempfile.gettempdir())  # which pads each block by itself
                while train:
                    cache.append(train.pop(0))
    held_rows = encoder.joined(valid, labelled=True) if valid else None
    return Rows.concat(train) if cache is None else cache, held_rows
