"""Forward: pair products, attention network, softmax and weighting in one pass over the batch."""

import triton
import triton.language as tl
from triton.language import tensor as Block

from iofm_ext.ops.triton.numerics import (
    add_apart,
    dot,
    narrow,
    round_tf32,
    split_tf32,
    store,
    times,
    widen,
)
from iofm_ext.ops.triton.pairs import (
    ABSENT,
    drop,
    dropout_keys,
    find_rows,
    load_rows,
    pair_scores,
    store_bits,
)
from iofm_ext.ops.triton.softmax import (
    DEAD,
    attend,
    empty_softmax,
    finished,
    load_softmax,
    merge,
    store_softmax,
)

LISTED = tl.constexpr(32)  # pairs, and as many samples, in a program of `list_pairs`
_MERGED = tl.constexpr(8)  # splits at a time, so that their loads wait together


@triton.jit
def _load_weight(
    weight: Block, units: Block, columns: Block, width: Block, height: Block, SPLIT: tl.constexpr
) -> tuple[Block, Block]:
    """A tile of W transposed, [columns, units]; if SPLIT, its high and low TF32 parts."""
    pointers = weight + units[None, :] * width + columns[:, None]
    high = tl.load(pointers, (columns < width)[:, None], 0.0)
    low = tl.load(pointers + height * width, (columns < width)[:, None], 0.0) if SPLIT else high
    return high, low


@triton.jit
def _add_product(
    total: Block, x: Block, high: Block, low: Block, SPLIT: tl.constexpr, APART: tl.constexpr
) -> Block:
    term = tl.zeros_like(total) if APART else total
    if SPLIT:
        x, x_low = split_tf32(x)
        term = dot(x, low, dot(x_low, high, term))
    elif high.dtype == tl.float32:
        x = round_tf32(x)
    term = dot(x, high, term)
    return add_apart(total, term) if APART else term


@triton.jit
def _fields_of(pair: Block, fields: Block) -> tuple[Block, Block]:
    firsts = tl.arange(0, 256)
    starts = (firsts * (2 * fields - firsts - 1)) >> 1
    first = tl.sum(((firsts < fields) & (starts <= pair)).to(tl.int32)) - 1
    return first, pair - ((first * (2 * fields - first - 3)) >> 1) + 1


@triton.jit(
    do_not_specialize=[
        *("batch", "fields", "table_rows", "pairs", "words", "splits", "span"),
        *("threshold", "own_masks"),
    ]
)
def score_samples(
    source: Block,
    aware: Block,  # [l, 2, width]
    weight: Block,  # [1 or 2, height, width]
    layer: Block,  # [2, height]
    arrivals: Block,  # [tiles], zeros
    partials: Block,  # scratch: [splits, 4, stride]
    scores: Block,  # out: [B]
    softmaxes: Block,  # out: [4, stride]
    saved: Block,  # out, or None: z [l, stride], the ReLU's bits [l, words, stride], maybe s
    seed: Block,  # [1] or None
    threshold: Block,
    own_masks: Block,  # 1 when each pair has its own dropout mask, 0 when they share one
    batch: Block,
    fields: Block,
    table_rows: Block,
    pairs: Block,
    embed: Block,
    stride: Block,
    width: Block,
    height: Block,
    words: Block,
    splits: Block,
    span: Block,
    coldness: Block,  # 1 / temperature
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    RESIDENT: tl.constexpr,  # W is one tile, so it stays on chip for all of the pairs
    SPLIT: tl.constexpr,  # float32 accuracy, from three TF32 products
    APART: tl.constexpr,  # products need `add_apart`, which takes twice the registers
) -> None:
    """A program owns a tile of samples and `span` of their pairs: all, unless the batch is small.

    The rows of a product are samples at one pair, so I and O broadcast. Of the programs that share
    a tile, the last to end merges their softmaxes, always in the same order.
    """
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    samples = tile * SAMPLES + tl.arange(0, SAMPLES)
    inside, sizes = samples < stride, (batch, fields, table_rows)
    keys = dropout_keys(seed, samples)
    if RESIDENT:
        width, height, words = COLUMNS, UNITS, 1
        high, low = _load_weight(
            weight, tl.arange(0, UNITS), tl.arange(0, COLUMNS), width, height, SPLIT
        )

    softmax = empty_softmax(samples)
    first, second = _fields_of(split * span, fields)
    stop = tl.minimum(split * span + span, pairs)
    for number in tl.range(split * span, stop, disable_licm=not RESIDENT):
        pair = tl.cast(number, tl.int64)
        own = find_rows(source, sizes, samples, first)
        other = find_rows(source, sizes, samples, second)
        z, s = tl.zeros([SAMPLES], tl.float32), tl.zeros([SAMPLES], tl.float32)
        for unit in tl.range(0, height, UNITS, disable_licm=not RESIDENT):
            units = unit + tl.arange(0, UNITS)
            total = tl.zeros([SAMPLES, UNITS], tl.float32)
            for column in range(0, width, COLUMNS):
                columns = column + tl.arange(0, COLUMNS)
                product = times(
                    load_rows(source, own, own[0] >= 0, columns, embed),
                    load_rows(source, other, other[0] >= 0, columns, embed),
                )
                factors = aware + pair * 2 * width + columns
                input_aware = tl.load(factors, columns < width, 0.0)
                output_aware = tl.load(factors + width, columns < width, 0.0)
                if not RESIDENT:
                    high, low = _load_weight(weight, units, columns, width, height, SPLIT)
                if unit == 0:
                    kept = drop(widen(product), keys, pair * own_masks, columns, threshold)
                    if RESIDENT:
                        s = pair_scores(kept, output_aware[None, :])
                    else:
                        s += tl.sum(kept * output_aware[None, :], 1)
                x = times(product, narrow(input_aware, product.dtype)[None, :])
                total = _add_product(total, x, high, low, SPLIT, APART)
            total += tl.load(layer + units)[None, :]
            active = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
            z += tl.sum(active * tl.load(layer + height + units)[None, :], 1)
            if saved is not None:
                store_bits(saved[1], total > 0, pair, unit, samples, words, stride)
        fate = tl.minimum(own[0], other[0])
        z = tl.where(fate >= 0, z * coldness, tl.where(fate == ABSENT, DEAD, float("nan")))
        s = tl.where(fate >= 0, s, tl.where(fate == ABSENT, 0.0, float("nan")))
        softmax = merge(softmax, (z, 1.0, s, 0.0))
        if saved is not None:
            tl.store(saved[0] + pair * stride + samples, z, inside)
            if len(saved) == 3:
                tl.store(saved[2] + pair * stride + samples, s, inside)
        first += (second + 1 == fields).to(tl.int32)
        second = tl.where(second + 1 == fields, first, second) + 1

    last = splits == 1
    if splits > 1:
        store_softmax(partials + split * 4 * stride + samples, stride, inside, softmax)
        tl.debug_barrier()  # the count speaks for every warp's stores
        last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
        if last:
            softmax = empty_softmax(samples)
            for start in range(0, splits, _MERGED):
                for step in tl.static_range(_MERGED):
                    part = partials + (start + step) * 4 * stride + samples
                    wanted = samples < tl.where(start + step < splits, stride, 0)
                    softmax = merge(softmax, load_softmax(part, stride, wanted))
    if last:
        store_softmax(softmaxes + samples, stride, inside, finished(softmax))
        store(scores + samples, softmax[2], samples < batch)


@triton.jit(do_not_specialize=["batch", "pairs"])
def list_pairs(
    logits: Block,  # [l, stride]
    saved_scores: Block,  # [l, stride]
    softmaxes: Block,  # [4, stride]
    attention_out: Block,  # out: [B, l]
    pair_scores_out: Block,  # out: [B, l]
    batch: Block,
    pairs: Block,
    stride: Block,
) -> None:
    """For a caller who asks for a and s."""
    samples = (tl.program_id(0) * LISTED + tl.arange(0, LISTED))[None, :].to(tl.int64)
    chosen = (tl.program_id(1) * LISTED + tl.arange(0, LISTED))[:, None].to(tl.int64)
    inside = (samples < batch) & (chosen < pairs)
    z = tl.load(logits + chosen * stride + samples, inside, DEAD)
    s = tl.load(saved_scores + chosen * stride + samples, inside, 0.0)
    a, _ = attend(load_softmax(softmaxes + samples, stride, samples < batch), z, s)
    tl.store(attention_out + samples * pairs + chosen, tl.where(z == DEAD, 0.0, a), inside)
    tl.store(pair_scores_out + samples * pairs + chosen, s, inside)
