"""Device functions that forward and backward share: pairs, rows, ReLU bits and dropout.

Per-pair arrays are [l, stride], with samples last, so that a tile of samples at one pair is
contiguous. `source` is (embeddings or table, mask, index, values), with None for what a call lacks.
"""

import triton
import triton.language as tl
from triton.language import tensor as Block

from iofm_ext.ops.triton.numerics import narrow, widen

# Row numbers that name no row. The smaller of a pair's two numbers tells the pair's fate.
ABSENT = tl.constexpr(-1)
PAST_TABLE = tl.constexpr(-2)


@triton.jit
def partner_range(group: Block, fields: Block, span: Block) -> tuple[Block, Block, Block]:
    """A group's field i and its range of distances d to the partners j = (i + d) mod m.

    Each field takes the half of the circle that follows it, so the groups cover every pair once
    and are of nearly one size.
    """
    field, start = group % fields, 1 + group // fields * span
    last = (fields - (2 * field >= fields).to(tl.int32)) // 2
    return field, start, tl.minimum(start + span, last + 1)


@triton.jit
def partner_at(field: Block, distance: Block, fields: Block) -> tuple[Block, Block]:
    """The partner j, and the pair's int64 position in `triu_indices` order."""
    partner = field + distance
    partner = tl.where(partner < fields, partner, partner - fields)
    first, second = tl.minimum(field, partner), tl.maximum(field, partner)
    return partner, (((first * (2 * fields - first - 3)) >> 1) + second - 1).to(tl.int64)


@triton.jit
def find_rows(source: Block, sizes: Block, samples: Block, field: Block) -> tuple[Block, Block]:
    """The rows that a field's slots read, and their values. `sizes` is (B, m, N)."""
    _, mask, index, values = source
    batch, fields, table_rows = sizes
    slots = samples * fields + field
    rows, present, scales = slots, samples < batch, tl.full(samples.shape, 1.0, tl.float32)
    if mask is not None:
        present &= tl.load(mask + slots, samples < batch, 0) != 0
    if index is not None:
        ids = tl.load(index + slots, samples < batch, ABSENT)
        present &= ids >= 0
        rows = tl.where(ids < table_rows, ids, PAST_TABLE).to(tl.int32)
    if values is not None:
        scales = widen(tl.load(values + slots, samples < batch, 0.0))
        present &= scales != 0
    return tl.where(present, rows, ABSENT), tl.where(present, scales, 0.0)


@triton.jit
def load_rows(source: Block, found: Block, wanted: Block, columns: Block, embed: Block) -> Block:
    """The embeddings [samples, columns] that `find_rows` found; zero where not wanted."""
    rows, scales = found
    pointers = source[0] + rows.to(tl.int64)[:, None] * embed + columns[None, :]
    vectors = tl.load(pointers, wanted[:, None] & (columns < embed)[None, :], 0.0)
    if source[3] is not None:
        vectors = narrow(widen(vectors) * scales[:, None], vectors.dtype)
    return vectors


@triton.jit
def pair_scores(product: Block, output_aware: Block) -> Block:
    """s of 16 columns, in one order of additions whatever layout the compiler picks.

    Where one pair has all the attention, s - y must be exactly 0. But backward may compute s again,
    and within forward Triton may do so in a second layout.
    """
    terms = tl.fma(product, output_aware, 0.0)  # a plain product could be fused into either sum
    for _ in tl.static_range(4):
        terms = tl.sum(tl.reshape(terms, terms.shape[0], terms.shape[1] // 2, 2), 2)
    return tl.sum(terms, 1)


@triton.jit
def store_bits(
    bits: Block, on: Block, pair: Block, unit: Block, samples: Block, words: Block, stride: Block
) -> None:
    """Packs `on` [samples, units from `unit`] into `bits` [l, words, stride].

    Units 2c and 2c + 1 of a word go to bits c and c + 16, so that `load_bits` makes two bfloat16
    at a time.
    """
    SAMPLES: tl.constexpr = on.shape[0]
    UNITS: tl.constexpr = on.shape[1]
    WORDS: tl.constexpr = (UNITS + 31) // 32
    units = tl.arange(0, UNITS) % 32
    flags = tl.where(on, (1 << (units // 2 + units % 2 * 16))[None, :], 0)
    packed = tl.sum(tl.reshape(flags, SAMPLES, WORDS, UNITS // WORDS), 2)
    offsets = (pair * words + unit // 32 + tl.arange(0, WORDS))[None, :] * stride + samples[:, None]
    tl.store(bits + offsets, packed, (samples < stride)[:, None])


@triton.jit
def load_bits(
    bits: Block,
    pair: Block,
    unit: Block,
    samples: Block,
    words: Block,
    stride: Block,
    UNITS: tl.constexpr,
) -> Block:
    """What `store_bits` packed, as bfloat16 zeros and ones [samples, UNITS]."""
    SAMPLES: tl.constexpr = samples.shape[0]
    WORDS: tl.constexpr = (UNITS + 31) // 32
    offsets = (pair * words + unit // 32 + tl.arange(0, WORDS))[None, :] * stride + samples[:, None]
    packed = tl.load(bits + offsets, (samples < stride)[:, None], 0)
    shifts = tl.arange(0, UNITS // WORDS // 2)
    both = ((packed[:, :, None] >> shifts[None, None, :]) & 0x10001) * 0x3F80
    halves = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))
    return tl.reshape(halves, SAMPLES, UNITS).to(tl.bfloat16, bitcast=True)


@triton.jit
def _mix_bits(x: Block) -> Block:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def dropout_keys(seed: Block, samples: Block) -> Block:
    """Each sample's key, as in csrc/dropout.h."""
    keys = samples.to(tl.uint32)
    if seed is not None:
        value = tl.load(seed)
        keys = _mix_bits(_mix_bits(value.to(tl.uint32) + keys) + (value >> 32).to(tl.uint32))
    return keys


@triton.jit
def drop(x: Block, keys: Block, mask_number: Block, columns: Block, threshold: Block) -> Block:
    """x [samples, columns] with 0 for the dropped elements. A thread hashes once for two."""
    if threshold is not None:
        counters = (mask_number.to(tl.uint32) << 16) + (columns >> 1).to(tl.uint32)
        words = _mix_bits(keys[:, None] + counters[None, :])
        draws = tl.where((columns & 1)[None, :] == 0, words & 0xFFFF, words >> 16)
        x = tl.where(draws.to(tl.int32) >= threshold, x, 0.0)
    return x
