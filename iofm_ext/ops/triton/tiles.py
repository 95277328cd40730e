"""Tile sizes, chosen from the shape and the card without autotuning."""

from typing import NamedTuple

import triton
from torch.torch_version import TorchVersion

from iofm_ext.ops.problem import pair_count
from iofm_ext.ops.triton.runtime import Card, ceil_div, round_up

_WARPS = 48  # for each multiprocessor: a few times what it holds, which evens out their ends
_MOST_SPLITS = 64  # one program merges them
_LEAN_PIPELINES = TorchVersion(triton.__version__) >= "3.9"  # 3.6's take more registers


class Tile(NamedTuple):
    samples: int
    columns: int  # of k
    units: int  # of t
    warps: int
    stages: int  # of the software pipeline that loads ahead
    registers: int = 255  # left to itself, ptxas spills a few bytes to reach a round number


class Tiling(NamedTuple):
    forward: Tile
    forward_16_bit: Tile
    embeddings: Tile
    parameters: Tile
    resident: bool = False  # W is a single tile


def _narrow(units: int) -> Tiling:
    """Programs of one warp, whose barriers cost nothing; many of them hide each other's loads."""
    tile = Tile(32, 16, units, 1, 1)
    small = tile._replace(registers=168)
    return Tiling(tile if units > 16 else small, small, small, tile, resident=True)


TILINGS = {
    "narrow-16": _narrow(16),
    "narrow-32": _narrow(32),
    # Bound by memory: many small programs that load well ahead.
    "flat": Tiling(
        Tile(32, 32, 16, 4, 3),
        Tile(32, 64, 16, 2, 3),
        Tile(64, 32, 16, 4, 1),
        Tile(32, 64, 16, 4, 3),
    ),
    "medium": Tiling(
        Tile(64, 16, 64, 4, 3, 248),
        Tile(64, 32, 64, 4, 3),
        Tile(64, 32, 64, 4, 3),
        Tile(32, 32, 64, 4, 3),
    ),
    # Bound by the products: the largest tiles that the registers hold.
    "wide": Tiling(
        Tile(128, 16, 64, 8, 3),
        Tile(128, 16, 128, 8, 3),
        Tile(128, 32, 64, 8, 3, 248),
        Tile(32, 32, 128, 8, 3),
    ),
    # sm_90 multiplies straight from shared memory, which frees registers, and has 227 KB of it.
    "wide-sm90": Tiling(
        Tile(128, 16, 128, 8, 3),
        Tile(128, 32, 128, 8, 4),
        Tile(128, 64, 64, 8, 3),
        Tile(64, 64 if _LEAN_PIPELINES else 32, 128, 8, 3),
    ),
}


def padded_height(embed: int, hidden: int) -> int:
    """t, padded to whole tiles of every tiling that some batch size or card selects."""
    if hidden <= 16:
        return 16
    if hidden <= 32 and embed <= 16:
        return 32
    return 64 if hidden <= 64 else round_up(hidden, 128)


def choose_tiling(sizes: tuple[int, int, int, int], card: Card) -> Tiling:
    batch, fields, embed, hidden = sizes
    height = padded_height(embed, hidden)
    if height <= 32:
        return TILINGS[f"narrow-{height}" if embed <= 16 else "flat"]
    fills_card = batch // 128 * pair_count(fields) >= card.processors
    if height > 64 and embed > 32 and fills_card:
        return TILINGS["wide-sm90" if card.capability == 90 else "wide"]
    return TILINGS["medium"]


def group_pairs(fields: int, wanted: int) -> tuple[int, int]:
    """Cuts each field's pairs into groups, about `wanted` in all: how many, and their size."""
    partners = fields // 2
    span = ceil_div(partners, max(ceil_div(wanted, fields), 1))
    return fields * ceil_div(partners, span), span


def split_pairs(pairs: int, tiles: int, tile: Tile, card: Card) -> tuple[int, int]:
    """How many programs share a tile's pairs, so that the card is full, and the pairs of each."""
    wanted = _WARPS * card.processors // (tile.warps * tiles)
    span = ceil_div(pairs, min(max(wanted, 1), _MOST_SPLITS))
    return ceil_div(pairs, span), span
