"""A stable sort of a batch's table rows in two launches, where torch's takes a dozen.

Chunks are sorted apart. Each entry then finds its place by searching those chunks whose range of
rows overlaps its own. Listed field by field, as the models list them, a batch has few of those.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Block

from iofm_ext.ops.triton.runtime import ceil_div, launch

_LEVELS = tl.constexpr(9)
_CHUNK = tl.constexpr(2**_LEVELS.value)
_MOST_CHUNKS = tl.constexpr(512)  # if they all overlap, the work grows with their square
_PLACED = tl.constexpr(128)  # entries in a program of `_merge_chunks`
_SEARCHED = tl.constexpr(8)  # chunks at a time
_PADDING = tl.constexpr(2**63 - 1)


class Sorted(NamedTuple):
    """A row's copies form a run, in their own order. Rows outside the table stay outside."""

    rows: Tensor  # [n]
    entries: Tensor  # [n]: where each of them stood


@triton.jit(do_not_specialize=["count", "table_rows"])
def _sort_chunks(rows: Block, keys: Block, count: Block, table_rows: Block) -> None:
    """A key is a row and its entry's number, so no two are equal."""
    entries = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    row = tl.minimum(tl.maximum(tl.load(rows + entries, entries < count, 0), -1), table_rows)
    tl.store(keys + entries, tl.sort(tl.where(entries < count, row << 32 | entries, _PADDING)))


@triton.jit(do_not_specialize=["count"])
def _merge_chunks(keys: Block, sorted_rows: Block, sorted_entries: Block, count: Block) -> None:
    start = tl.program_id(0) * _PLACED
    own = tl.load(keys + start + tl.arange(0, _PLACED))
    lowest = tl.load(keys + start)
    highest = tl.load(keys + tl.minimum(start + _PLACED, count) - 1)
    chunks = tl.arange(0, _MOST_CHUNKS)
    exists = chunks * _CHUNK < count
    firsts = tl.load(keys + chunks * _CHUNK, exists, _PADDING)
    lasts = tl.load(keys + chunks * _CHUNK + _CHUNK - 1, exists, _PADDING)
    overlaps = (lasts >= lowest) & (firsts <= highest)
    begin = tl.min(tl.where(overlaps, chunks, _MOST_CHUNKS))
    end = tl.max(tl.where(overlaps, chunks, 0)) + 1
    below = (lasts < lowest) & ((chunks < begin) | (chunks >= end))

    smaller = tl.zeros([_SEARCHED, _PLACED], tl.int32)
    for first in range(begin, end, _SEARCHED):
        searched = first + tl.arange(0, _SEARCHED)[:, None]
        chunk = keys + tl.minimum(searched, end - 1) * _CHUNK
        found = tl.zeros_like(smaller)
        for level in tl.static_range(_LEVELS - 1, -2, -1):  # the last level is taken twice
            reach = 1 << max(level, 0)
            found += tl.where(tl.load(chunk + found + reach - 1) < own[None, :], reach, 0)
        smaller += tl.where(searched < end, found, 0)
    place = tl.sum(smaller, 0) + _CHUNK * tl.sum(below.to(tl.int32))
    tl.store(sorted_rows + place, (own >> 32).to(tl.int32), own != _PADDING)
    tl.store(sorted_entries + place, own.to(tl.int32), own != _PADDING)


def sort_rows(rows: Tensor, table_rows: int) -> Sorted:
    """`rows` is int64 [n] and contiguous."""
    count = len(rows)
    if table_rows >= 2**31 - 1:
        return Sorted(*rows.sort(stable=True))
    chunks = ceil_div(count, _CHUNK.value)
    if chunks > _MOST_CHUNKS.value:  # 32-bit keys halve torch's passes
        return Sorted(*rows.clamp(-1, table_rows).int().sort(stable=True))
    keys = rows.new_empty(chunks * _CHUNK.value)
    result = Sorted(*(rows.new_empty(count, dtype=torch.int32) for _ in range(2)))
    launch(_sort_chunks, (chunks,), rows, keys, count, table_rows, num_warps=8)
    launch(_merge_chunks, (ceil_div(count, _PLACED.value),), keys, *result, count, num_warps=8)
    return result
