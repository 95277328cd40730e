"""The backward kernels. Forward's product is not repeated, and no two programs write to one place.

Forward left each sample's softmax, and each pair's z, ReLU bits M and usually s. The gradient of
the embeddings sums over pairs and those of the parameters sum over samples, so each has a kernel
whose loop runs along its sum. That needs no atomics, and results repeat bit for bit.
"""

import triton
import triton.language as tl
from triton.language import tensor as Block

from iofm_ext.ops.triton.numerics import (
    add_apart,
    dot,
    dot_parts,
    settle,
    split_bfloat16,
    store,
    widen,
)
from iofm_ext.ops.triton.pairs import (
    drop,
    dropout_keys,
    find_rows,
    load_bits,
    load_rows,
    pair_scores,
    partner_at,
    partner_range,
)
from iofm_ext.ops.triton.softmax import DEAD, attend, load_softmax, load_softmax_at_once

ELEMENTS = tl.constexpr(256)  # of dI and dO in a program of `sum_partials`


@triton.jit
def _load_parts(
    parts: Block, units: Block, columns: Block, width: Block, height: Block
) -> tuple[Block, Block, Block]:
    pointers, inside = parts + units[:, None] * width + columns[None, :], (columns < width)[None, :]
    high = tl.load(pointers, inside, 0.0)
    middle = tl.load(pointers + height * width, inside, 0.0)
    return high, middle, tl.load(pointers + 2 * height * width, inside, 0.0)


@triton.jit
def _attend_saved(
    saved: Block, softmax: Block, at: Block, inside: Block, product: Block, output_aware: Block
) -> tuple[Block, Block]:
    """Where forward saved no s, it is computed again from P and O; one of them has had dropout."""
    z = tl.load(saved[0] + at, inside, DEAD)
    if len(saved) < 3:
        s = tl.where(z == DEAD, 0.0, pair_scores(product, output_aware))
    else:
        s = tl.load(saved[2] + at, inside, 0.0)
    return attend(softmax, z, s)


@triton.jit(
    do_not_specialize=["batch", "fields", "table_rows", "hidden", "words", "threshold", "own_masks"]
)
def embedding_gradients(
    source: Block,
    aware: Block,  # [l, 2, width]
    scaled_parts: Block,  # [3, height, width]
    softmaxes: Block,  # [4, stride]
    saved: Block,  # z [l, stride], the ReLU's bits [l, words, stride], maybe s
    grad_scores: Block,  # [B]
    seed: Block,  # [1] or None
    threshold: Block,
    own_masks: Block,
    grad_embeddings: Block,  # out: [B, m, k]
    batch: Block,
    fields: Block,
    table_rows: Block,
    embed: Block,
    hidden: Block,
    stride: Block,
    width: Block,
    height: Block,
    words: Block,
    coldness: Block,
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    RESIDENT: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """de_i = dy sum_j e_j (slope (M @ hW) I + a keep O), for a tile of samples and columns."""
    if RESIDENT:
        width, height, words = COLUMNS, UNITS, 1
    program, slices = tl.program_id(0), tl.cdiv(width, COLUMNS)
    columns = program % slices * COLUMNS + tl.arange(0, COLUMNS)
    field = program // slices % fields
    samples = program // slices // fields * SAMPLES + tl.arange(0, SAMPLES)
    inside, sizes = samples < stride, (batch, fields, table_rows)
    softmax = load_softmax(softmaxes + samples, stride, inside)
    keys = dropout_keys(seed, samples)
    if RESIDENT:
        high, middle, low = _load_parts(scaled_parts, tl.arange(0, UNITS), columns, width, height)

    rows, values = find_rows(source, sizes, samples, field)
    own = widen(load_rows(source, (rows, values), rows >= 0, columns, embed))
    total = tl.zeros([SAMPLES, COLUMNS], tl.float32)
    for distance in range(1, fields):
        partner, pair = partner_at(field, distance, fields)
        found = find_rows(source, sizes, samples, partner)
        if RESIDENT:
            on = load_bits(saved[1], pair, 0, samples, words, stride, UNITS)
            back = dot_parts(on, high, middle, low, tl.zeros_like(total), PARTS)
        else:
            back = tl.zeros_like(total)
            for unit in range(0, hidden, UNITS):
                on = load_bits(saved[1], pair, unit, samples, words, stride, UNITS)
                units = unit + tl.arange(0, UNITS)
                high, middle, low = _load_parts(scaled_parts, units, columns, width, height)
                back = add_apart(
                    back, dot_parts(on, high, middle, low, tl.zeros_like(total), PARTS)
                )
        other = widen(load_rows(source, found, found[0] >= 0, columns, embed))
        input_aware = tl.load(aware + pair * 2 * width + columns, columns < width, 0.0)
        output_aware = tl.load(aware + (pair * 2 + 1) * width + columns, columns < width, 0.0)
        kept = drop(output_aware[None, :], keys, pair * own_masks, columns, threshold)
        a, slope = _attend_saved(saved, softmax, pair * stride + samples, inside, own * other, kept)
        direct = a[:, None] * kept
        total += other * (back * (coldness * slope)[:, None] * input_aware[None, :] + direct)

    scale = values * widen(tl.load(grad_scores + samples, samples < batch, 0.0))
    total = tl.where((rows >= 0)[:, None], total * scale[:, None], 0.0)
    target = grad_embeddings + (samples * fields + field).to(tl.int64)[:, None] * embed + columns
    store(target, total, (samples < batch)[:, None] & (columns < embed)[None, :])


@triton.jit
def _parts_as_columns(x: Block) -> Block:
    """bfloat16 [samples, 8], whose rows add up to x [samples]."""
    high, middle, low = split_bfloat16(x[:, None], False)
    column = tl.arange(0, 8)[None, :]
    rest = tl.where(column == 1, middle, tl.where(column == 2, low, tl.zeros_like(low)))
    return tl.where(column == 0, high, rest)


@triton.jit(
    do_not_specialize=[
        *("batch", "fields", "table_rows", "words", "groups", "span", "unit_tiles"),
        *("threshold", "own_masks"),
    ]
)
def parameter_partials(
    source: Block,
    aware: Block,  # [l, 2, width]
    scaled_weight: Block,  # [height, width]
    softmaxes: Block,  # [4, stride]
    saved: Block,  # z [l, stride], the ReLU's bits [l, words, stride], maybe s
    grad_scores: Block,  # [B]
    seed: Block,  # [1] or None
    threshold: Block,
    own_masks: Block,
    input_partials: Block,  # out: [shards, unit_tiles, l, width]
    output_partials: Block,  # out: [shards, l, width]
    weight_partials: Block,  # out: [shards, groups, height, width]
    bias_partials: Block,  # out: [shards, groups, height]
    batch: Block,
    fields: Block,
    table_rows: Block,
    embed: Block,
    stride: Block,
    width: Block,
    height: Block,
    words: Block,
    groups: Block,
    span: Block,
    unit_tiles: Block,
    shard_size: Block,
    coldness: Block,
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A program owns a tile of W, up to `span` pairs of one field, and a shard of the batch.

    With g = dy slope, one product per pair, H = M^T (g P), gives both dI = sum_t hW H and the
    pair's term H I of G. `sum_partials` makes dW, db and dh of G and c = M^T g.
    """
    program, shard, slices = tl.program_id(0), tl.program_id(1), tl.cdiv(width, COLUMNS)
    column = program % slices * COLUMNS
    unit_tile, group = program // slices % unit_tiles, program // slices // unit_tiles
    columns, units = column + tl.arange(0, COLUMNS), unit_tile * UNITS + tl.arange(0, UNITS)
    field, start, stop = partner_range(group, fields, span)
    pairs, in_width = fields * (fields - 1) // 2, columns < width
    sizes = batch, fields, table_rows

    weight_total = tl.zeros([UNITS, COLUMNS], tl.float32)
    bias_total = tl.zeros([UNITS, 8], tl.float32)
    for distance in tl.range(start, stop, disable_licm=True):
        partner, pair = partner_at(field, distance, fields)
        outer = tl.zeros_like(weight_total)
        output_total = tl.zeros([SAMPLES, COLUMNS], tl.float32)
        output_aware = tl.load(aware + (pair * 2 + 1) * width + columns, in_width, 0.0)[None, :]
        first = shard * shard_size
        for sample in range(first, tl.minimum(first + shard_size, stride), SAMPLES):
            samples = tl.multiple_of(sample, 16) + tl.arange(0, SAMPLES)
            inside = samples < stride
            own = find_rows(source, sizes, samples, field)
            other = find_rows(source, sizes, samples, partner)
            live = (own[0] | other[0]) >= 0
            product = widen(load_rows(source, own, live, columns, embed))
            product *= widen(load_rows(source, other, live, columns, embed))
            softmax = load_softmax_at_once(softmaxes + samples, stride, inside)
            kept = drop(product, dropout_keys(seed, samples), pair * own_masks, columns, threshold)
            at = pair * stride + samples
            a, slope = _attend_saved(saved, softmax, at, inside, kept, output_aware)
            upstream = widen(tl.load(grad_scores + samples, samples < batch, 0.0))
            a, g = upstream * a, upstream * coldness * slope
            on = tl.trans(
                load_bits(saved[1], pair, unit_tile * UNITS, samples, words, stride, UNITS)
            )
            if unit_tile == 0:
                output_total += a[:, None] * kept
            high, middle, low = split_bfloat16(settle(g[:, None] * product), PARTS == 1)
            if PARTS == 3:
                outer += dot_parts(on, high, middle, low, tl.zeros_like(outer), PARTS)
            else:  # no registers for a second sum, and no need: Triton waits for this product
                outer = dot_parts(on, high, middle, low, outer, PARTS)
            if column == 0:
                counts = dot(on, _parts_as_columns(g), tl.zeros_like(bias_total))
                bias_total = add_apart(bias_total, counts)

        input_aware = tl.load(aware + pair * 2 * width + columns, in_width, 0.0)
        weight_total += outer * input_aware[None, :]
        tile = scaled_weight + units[:, None] * width + columns[None, :]
        input_total = tl.sum(outer * tl.load(tile, in_width[None, :], 0.0), 0)
        row = (shard * unit_tiles + unit_tile) * pairs + pair
        tl.store(input_partials + row * width + columns, input_total, in_width)
        if unit_tile == 0:
            row = shard * pairs + pair
            tl.store(output_partials + row * width + columns, tl.sum(output_total, 0), in_width)

    rows = (shard * groups + group).to(tl.int64) * height + units
    tl.store(weight_partials + rows[:, None] * width + columns, weight_total, in_width[None, :])
    if column == 0:
        tl.store(bias_partials + rows, tl.sum(bias_total, 1))


@triton.jit
def _sum_planes(
    pointers: Block, inside: Block, planes: Block, plane_size: Block, PLANES: tl.constexpr
) -> Block:
    total = tl.zeros([PLANES, pointers.shape[0]], tl.float32)
    for start in range(0, planes, PLANES):
        plane = (start + tl.arange(0, PLANES))[:, None]
        offsets = plane.to(tl.int64) * plane_size
        total += tl.load(pointers[None, :] + offsets, (plane < planes) & inside[None, :], 0.0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["pairs", "embed", "hidden", "shards", "groups", "unit_tiles"])
def sum_partials(
    input_partials: Block,
    output_partials: Block,
    weight_partials: Block,
    bias_partials: Block,
    weight: Block,  # [t, k]
    layer: Block,  # [2, height]
    grad_input_aware: Block,  # out: [l, k]
    grad_output_aware: Block,  # out: [l, k]
    grad_weight: Block,  # out: [t, k]
    grad_bias: Block,  # out: [t]
    grad_projection: Block,  # out: [t]
    pairs: Block,
    embed: Block,
    hidden: Block,
    width: Block,
    height: Block,
    shards: Block,
    groups: Block,
    unit_tiles: Block,
    keep_scale: Block,
    PLANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first t programs own a hidden unit each, and the others a piece of dI and dO."""
    unit = tl.program_id(0)
    if unit < hidden:
        b, h = tl.load(layer + unit), tl.load(layer + height + unit)
        planes, alone = shards * groups, unit + tl.arange(0, 1)
        c = _sum_planes(bias_partials + alone, alone < hidden, planes, height, 2048)
        products = tl.zeros([COLUMNS], tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            pointers = weight_partials + unit * width + columns
            total = _sum_planes(pointers, columns < width, planes, height * width, PLANES)
            store(grad_weight + unit * embed + columns, h * total, columns < embed)
            w = widen(tl.load(weight + unit * embed + columns, columns < embed, 0.0))
            products += w * total
        store(grad_bias + alone, h * c, alone < hidden)
        store(grad_projection + alone, tl.sum(products) + b * c, alone < hidden)
    else:
        padded, size = (unit - hidden) * ELEMENTS + tl.arange(0, ELEMENTS), pairs * width
        offsets = padded // width * embed + padded % width
        real = (padded < size) & (padded % width < embed)
        summed = _sum_planes(input_partials + padded, padded < size, shards * unit_tiles, size, 16)
        store(grad_input_aware + offsets, summed, real)
        summed = _sum_planes(output_partials + padded, padded < size, shards, size, 16)
        store(grad_output_aware + offsets, keep_scale * summed, real)
