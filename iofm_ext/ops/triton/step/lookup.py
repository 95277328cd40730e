"""From a batch's ids to every table's embeddings and the linear score, in one launch.

models/fields.py defines the result in PyTorch. Backward sorts the batch's rows once for all tables.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Block

from iofm_ext.ops.triton.runtime import ceil_div, launch
from iofm_ext.ops.triton.step.row_sums import Copies, list_copies, sum_copies, tiling
from iofm_ext.ops.triton.step.sorting import sort_rows

_SAMPLES = tl.constexpr(4)  # in a program that sums over the fields
_FIELDS = tl.constexpr(64)  # that it takes at a time
_FLAGGED = tl.constexpr(1024)


class Slots(NamedTuple):
    """A batch, in contiguous tensors."""

    ids: Tensor  # [B, m, n]
    values: Tensor | None  # [B, m, n]
    kept: Tensor | None  # bool [B, m], from field dropout
    dims: Tensor  # [m], or [1] for rows without fields
    offsets: Tensor  # likewise


@triton.jit
def _read_slot(
    batch: Block, cells: Block, fields: Block, real: Block, slot: Block, slots: Block
) -> tuple[Block, Block, Block]:
    """A slot's row, its value or 0 if it is absent, and whether its id lies outside its field."""
    ids, values, kept, dims, offsets, field_step = batch
    at = cells.to(tl.int64) * slots + slot
    number = tl.load(ids + at, real, 0).to(tl.int64)
    outside = (number < -1) | (number >= tl.load(dims + fields * field_step, real, 1))
    named = real & (number >= 0) & ~outside
    row = tl.load(offsets + fields * field_step, real, 0) + tl.where(named, number, 0)
    if kept is not None:
        named &= tl.load(kept + cells, real, 0) != 0
    value = 1.0 if values is None else tl.load(values + at, real, 0.0)
    return row, tl.where(named, value, 0.0), outside


@triton.jit(do_not_specialize=["samples", "fields"])
def _look_up(
    batch: Block,
    tables: Block,  # [N, width] each
    linear: Block,  # [N] or None
    bias: Block,  # [1]
    embeddings: Block,  # out: [B, m, width] for each table
    summary: Block,  # out: the linear score [B], present fields [B, m] and stray samples [B]
    listing: Block,  # out, or None: rows and values [m, B, n]
    samples: Block,
    fields: Block,
    slots: Block,
    WIDTHS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid's last column sums over the fields. The others own ROWS cells of [B, m] each."""
    if tl.program_id(1) < tl.num_programs(1) - 1:
        cells = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        real = cells < samples * fields
        for table in tl.static_range(len(tables)):
            if tl.program_id(1) * COLUMNS[table] < WIDTHS[table]:
                columns = tl.program_id(1) * COLUMNS[table] + tl.arange(0, COLUMNS[table])[None, :]
                inside = columns < WIDTHS[table]
                total = tl.zeros([ROWS, COLUMNS[table]], tl.float32)
                for slot in range(slots):
                    row, value, _ = _read_slot(batch, cells, cells % fields, real, slot, slots)
                    vectors = tables[table] + row * WIDTHS[table] + columns
                    total += value * tl.load(vectors, (value != 0) & inside, 0.0)
                target = embeddings[table] + cells.to(tl.int64) * WIDTHS[table] + columns
                tl.store(target, total, real & inside)
    elif tl.program_id(0) * _SAMPLES < samples:
        _summarize(batch, linear, bias, summary, listing, samples, fields, slots)


@triton.jit
def _summarize(
    batch: Block,
    linear: Block,
    bias: Block,
    summary: Block,
    listing: Block,
    samples: Block,
    fields: Block,
    slots: Block,
) -> None:
    scores, mask, stray = summary
    sample = tl.program_id(0) * _SAMPLES + tl.arange(0, _SAMPLES)
    terms = tl.zeros([_SAMPLES, _FIELDS], tl.float32)
    strays = tl.zeros([_SAMPLES, _FIELDS], tl.int1)
    for first in range(0, fields, _FIELDS):
        field = tl.broadcast_to(first + tl.arange(0, _FIELDS)[None, :], terms.shape)
        cells, real = (
            sample[:, None] * fields + field,
            (sample < samples)[:, None] & (field < fields),
        )
        present = tl.zeros_like(strays)
        for slot in range(slots):
            row, value, outside = _read_slot(batch, cells, field, real, slot, slots)
            present |= value != 0
            strays |= outside
            if linear is not None:
                terms += value * tl.load(linear + row, value != 0, 0.0)
            if listing is not None:
                entry = (field * samples + sample[:, None]) * slots + slot
                tl.store(listing[0] + entry, row, real)
                tl.store(listing[1] + entry, value, real)
        tl.store(mask + cells, present, real)
    tl.store(scores + sample, tl.sum(terms, 1) + tl.load(bias), sample < samples)
    tl.store(stray + sample, tl.max(strays.to(tl.int32), 1) != 0, sample < samples)


class Lookup(torch.autograd.Function):
    """Gives the linear score [B], the present fields [B, m], the stray samples [B], and each
    table's embeddings [B, m, width].

    The tables are float32 and contiguous. `linear` is the number of the one that the score sums.
    """

    @staticmethod
    def forward(
        ctx: Any,
        batch: Slots,
        linear: int | None,
        sparse: list[bool],
        bias: Tensor,
        *tables: Tensor,
    ) -> tuple[Tensor, ...]:
        ids = batch.ids
        samples, fields, slots = ids.shape
        widths = tuple(table.shape[1] for table in tables)
        embeddings = tuple(bias.new_empty(samples, fields, width) for width in widths)
        flags = (ids.new_empty(shape, dtype=torch.bool) for shape in ((samples, fields), samples))
        summary = (bias.new_empty(samples), *flags)
        listing = None
        if any(ctx.needs_input_grad):
            listing = ids.new_empty(ids.numel(), dtype=torch.int64), bias.new_empty(ids.numel())
            ctx.save_for_backward(*listing)
        (tiles, blocks), constants = tiling(samples * fields, widths)
        launch(
            _look_up,
            (max(tiles, ceil_div(samples, _SAMPLES.value)), blocks + 1),
            (*batch, int(len(batch.dims) > 1)),
            *(tables, None if linear is None else tables[linear], bias),
            *(embeddings, summary, listing, samples, fields, slots),
            **constants,
        )
        ctx.options = linear, sparse, len(tables[0]), fields, slots
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*summary[1:])
        return *summary, *embeddings

    @staticmethod
    def backward(ctx: Any, grad_score: Tensor | None, *others: Any) -> tuple[Tensor | None, ...]:
        linear, sparse, table_rows, fields, slots = ctx.options
        rows, scales = ctx.saved_tensors
        gradients, grad_bias = list(others[2:]), None
        if grad_score is not None:
            grad_bias = grad_score.sum(0, keepdim=True)
            if linear is not None:
                spread, own = grad_score[:, None, None].expand(-1, fields, 1), gradients[linear]
                gradients[linear] = spread if own is None else spread + own
        found: dict[int, Tensor] = {}
        for kind in (False, True):
            wanted = {
                number: each if 1 in (each.shape[2], each.stride(2)) else each.contiguous()
                for number, each in enumerate(gradients)
                if each is not None and ctx.needs_input_grad[4 + number] and sparse[number] == kind
            }
            if wanted:
                copies = Copies(list(wanted.values()), scales, slots)
                found.update(zip(wanted, _gradients(copies, rows, table_rows, kind), strict=True))
        return None, None, None, grad_bias, *map(found.get, range(len(gradients)))


def _gradients(copies: Copies, rows: Tensor, table_rows: int, sparse: bool) -> Sequence[Tensor]:
    if torch.is_grad_enabled():  # a second derivative needs torch's own ops
        assert copies.scales is not None
        scales = copies.scales[:, None]
        listed = (g.transpose(0, 1).flatten(0, 1) for g in copies.gradients)
        repeated = (each.repeat_interleave(copies.slots, 0) for each in listed)
        lists = tuple(torch.where(scales != 0, each, 0) * scales for each in repeated)
        if not sparse:
            return [x.new_zeros(table_rows, x.shape[1]).index_put((rows,), x, True) for x in lists]
    elif sparse:
        lists = list_copies(copies)
    else:
        return sum_copies(copies, sort_rows(rows, table_rows), table_rows, by_row=True)
    return [
        torch.sparse_coo_tensor(rows[None], x, (table_rows, x.shape[1]), check_invariants=False)
        for x in lists
    ]


@triton.jit(do_not_specialize=["count"])
def _fill_where(numbers: Block, flags: Block, out: Block, filler: Block, count: Block) -> None:
    at = tl.program_id(0) * _FLAGGED + tl.arange(0, _FLAGGED)
    flagged, number = tl.load(flags + at, at < count), tl.load(numbers + at, at < count)
    tl.store(out + at, tl.where(flagged, filler, number), at < count)


class Filled(torch.autograd.Function):
    """`masked_fill` of a vector, in one launch each way where torch takes two."""

    @staticmethod
    def forward(ctx: Any, numbers: Tensor, flags: Tensor, filler: float) -> Tensor:
        ctx.flags, count = flags, len(flags)
        out = numbers.new_empty(count)
        grid = (ceil_div(count, _FLAGGED.value),)
        launch(_fill_where, grid, numbers.contiguous(), flags, out, filler, count)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return Filled.apply(gradient, ctx.flags, 0.0), None, None
