"""Adds up the gradients of each table row's copies in a fixed order, for several tables at once.

A program owns a tile of the sorted entries, and writes the sum of each run that ends there. A
second launch adds what earlier tiles hold of a run. With no atomics, results repeat bit for bit.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Block

from iofm_ext.ops.triton.numerics import widen
from iofm_ext.ops.triton.runtime import ceil_div, constants, launch, power_of_two, round_up
from iofm_ext.ops.triton.step.sorting import Sorted

_TILES_AT_ONCE = tl.constexpr(64)


class Copies(NamedTuple):
    """The gradients of n = m B `slots` entries, which are listed field by field."""

    gradients: Sequence[Tensor]  # [B, m, width] for each table, with a last stride of 1
    scales: Tensor | None = None  # [n]; an entry whose scale is 0 counts as 0, whatever it holds
    slots: int = 1  # adjacent entries that share a gradient

    def arguments(self) -> tuple[object, ...]:
        """What the kernels take first."""
        sources = tuple((each, *each.stride()[:2]) for each in self.gradients)
        return sources, self.scales, len(self.gradients[0]), self.slots

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(each.shape[2] for each in self.gradients)


def tiling(count: int, widths: tuple[int, ...]) -> tuple[tuple[int, int], dict[str, object]]:
    """The grid and constants of a kernel whose programs own ROWS rows and COLUMNS of each table."""
    columns = tuple(power_of_two(width, 64) for width in widths)
    rows = min(2048 // max(columns), 128)
    grid = ceil_div(count, rows), ceil_div(max(widths), max(columns))
    return grid, {"WIDTHS": constants(widths), "COLUMNS": constants(columns), "ROWS": rows}


@triton.jit
def _locate(
    scales: Block, batch: Block, slots: Block, entries: Block, real: Block
) -> tuple[Block, Block, Block]:
    """The entries' samples, fields and scales, as columns."""
    scale = real.to(tl.float32) if scales is None else tl.load(scales + entries, real, 0.0)
    cells = (entries // slots)[:, None]
    return (cells % batch).to(tl.int64), (cells // batch).to(tl.int64), scale[:, None]


@triton.jit
def _load_copies(source: Block, located: Block, columns: Block, WIDTH: tl.constexpr) -> Block:
    gradient, sample_stride, field_stride = source
    samples, fields, scale = located
    pointers = gradient + samples * sample_stride + fields * field_stride + columns
    return scale * widen(tl.load(pointers, (scale != 0) & (columns < WIDTH), 0.0))


@triton.jit(do_not_specialize=["batch", "count"])
def _list_copies(
    sources: Block,
    scales: Block,
    batch: Block,
    slots: Block,
    lists: Block,  # out: [n, width] for each table
    count: Block,
    WIDTHS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    entries = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    located = _locate(scales, batch, slots, entries, entries < count)
    for table in tl.static_range(len(sources)):
        columns = (tl.program_id(1) * COLUMNS[table] + tl.arange(0, COLUMNS[table]))[None, :]
        copies = _load_copies(sources[table], located, columns, WIDTHS[table])
        target = lists[table] + entries.to(tl.int64)[:, None] * WIDTHS[table] + columns
        tl.store(target, copies, (entries < count)[:, None] & (columns < WIDTHS[table]))


@triton.jit
def _add_within_run(
    first_starts: Block, first: Block, second_starts: Block, second: Block
) -> tuple[Block, Block]:
    return first_starts | second_starts, tl.where(second_starts != 0, second, first + second)


@triton.jit
def run_ends(rows: Block, places: Block, count: Block, table_rows: Block) -> tuple[Block, Block]:
    """The sorted rows at `places`, and which of them are the last copy of a row of the table."""
    row = tl.load(rows + places, places < count, -1)
    following = tl.load(rows + places + 1, places + 1 < count, -1)
    return row, (row != following) & (row >= 0) & (row < table_rows)


@triton.jit(do_not_specialize=["batch", "count", "table_rows"])
def _sum_tiles(
    sources: Block,
    scales: Block,
    batch: Block,
    slots: Block,
    order: Block,
    sums: Block,  # out: [N or n, width] for each table
    carries: Block,  # out: [tiles, width] for each table, the sum of the tile's last run
    count: Block,
    table_rows: Block,
    BY_ROW: tl.constexpr,
    WIDTHS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, entries = order
    tile = tl.program_id(0)
    places = tile * ROWS + tl.arange(0, ROWS)
    real, last = places < count, (tl.arange(0, ROWS) == ROWS - 1)[:, None]
    row, ends = run_ends(rows, places, count, table_rows)
    starts = (tl.load(rows + places - 1, real & (places > 0), -1) != row).to(tl.int32)[:, None]
    located = _locate(scales, batch, slots, tl.load(entries + places, real, 0), real)
    targets = (row if BY_ROW else places).to(tl.int64)[:, None]
    for table in tl.static_range(len(sources)):
        if tl.program_id(1) * COLUMNS[table] < WIDTHS[table]:
            columns = (tl.program_id(1) * COLUMNS[table] + tl.arange(0, COLUMNS[table]))[None, :]
            inside = columns < WIDTHS[table]
            copies = _load_copies(sources[table], located, columns, WIDTHS[table])
            flags = tl.broadcast_to(starts, copies.shape)
            totals = tl.associative_scan((flags, copies), 0, _add_within_run)[1]
            target = sums[table] + targets * WIDTHS[table] + columns
            tl.store(target, totals, ends[:, None] & inside)
            carry = carries[table] + tile.to(tl.int64) * WIDTHS[table] + columns
            tl.store(carry + tl.zeros_like(targets), totals, last & inside)


@triton.jit(do_not_specialize=["count", "table_rows"])
def _add_carries(
    rows: Block,
    sums: Block,
    carries: Block,
    count: Block,
    table_rows: Block,
    BY_ROW: tl.constexpr,
    WIDTHS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Only a run's last tile looks back, or the work would grow with the square of its length."""
    tile = tl.program_id(0) + 1
    places = tile * ROWS + tl.arange(0, ROWS)
    row, ends = run_ends(rows, places, count, table_rows)
    continued = tl.load(rows + tile * ROWS - 1)
    place = tl.max(tl.where(ends & (row == continued), places, -1))
    if place >= 0:
        target = (continued if BY_ROW else place).to(tl.int64)
        while tile > 0:
            earlier = tile - 1 - tl.arange(0, _TILES_AT_ONCE)
            same = tl.load(rows + earlier * ROWS + ROWS - 1, earlier >= 0, -1) == continued
            for table in tl.static_range(len(sums)):
                columns = tl.program_id(1) * COLUMNS[table] + tl.arange(0, COLUMNS[table])
                inside = columns < WIDTHS[table]
                held = carries[table] + earlier.to(tl.int64)[:, None] * WIDTHS[table] + columns
                carried = tl.sum(tl.load(held, same[:, None] & inside[None, :], 0.0), 0)
                total = sums[table] + target * WIDTHS[table] + columns
                carried += tl.load(total, inside)
                tl.debug_barrier()  # several warps may hold one column
                tl.store(total, carried, inside)
            tile = tl.where(tl.sum(same.to(tl.int32)) == _TILES_AT_ONCE, tile - _TILES_AT_ONCE, 0)
            tl.debug_barrier()


def list_copies(copies: Copies) -> tuple[Tensor, ...]:
    """Each table's entries as [n, width]: the values of a sparse gradient."""
    first = copies.gradients[0]
    count = first.shape[0] * first.shape[1] * copies.slots
    lists = tuple(first.new_empty(count, width) for width in copies.widths)
    grid, sizes = tiling(count, copies.widths)
    launch(_list_copies, grid, *copies.arguments(), lists, count, **sizes)
    return lists


def sum_copies(copies: Copies, order: Sorted, table_rows: int, by_row: bool) -> tuple[Tensor, ...]:
    """Each table's sums in float32.

    With `by_row` they are dense gradients, [N, width]. Without, they are [n, width], where only the
    last place of each run is written.
    """
    count, widths = len(order.rows), copies.widths
    (tiles, blocks), sizes = tiling(count, widths)
    new = order.rows.new_zeros if by_row else order.rows.new_empty
    sums = _carved(new, table_rows if by_row else count, widths)
    carries = _carved(order.rows.new_empty, tiles, widths)
    common = (sums, carries, count, table_rows, by_row)
    launch(_sum_tiles, (tiles, blocks), *copies.arguments(), tuple(order), *common, **sizes)
    launch(_add_carries, (max(tiles - 1, 0), blocks), order.rows, *common, **sizes)
    return sums


def _carved(new: Callable[..., Tensor], rows: int, widths: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Aligned matrices in one allocation, which one launch can clear."""
    padded = round_up(rows, 4)
    memory = new(padded * sum(widths), dtype=torch.float32)
    pieces = memory.split_with_sizes([padded * width for width in widths])
    return tuple(p.view(padded, w)[:rows] for p, w in zip(pieces, widths, strict=True))
