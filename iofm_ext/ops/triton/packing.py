"""The first launch of a call: pads and splits the parameters, as the main kernels read them."""

import triton
import triton.language as tl
from triton.language import tensor as Block

from iofm_ext.ops.triton.numerics import split_bfloat16, split_tf32, store, widen

ELEMENTS = tl.constexpr(512)  # of each array in a program


@triton.jit(do_not_specialize=["pairs", "embed", "hidden", "tiles"])
def pack(
    input_aware: Block,  # [l, k]
    output_aware: Block,  # [l, k]
    weight: Block,  # [t, k]
    bias: Block,  # [t]
    projection: Block,  # [t]
    aware: Block,  # out: [l, 2, width], I and O / (1 - rate)
    layer: Block,  # out: [2, height], b and h
    forward_weight: Block,  # out: [height, width]; float32 has two such planes, its TF32 parts
    scaled_weight: Block,  # out: [height, width], h W
    scaled_parts: Block,  # out: [3, height, width], its bfloat16 parts
    arrivals: Block,  # out: [tiles], zeros
    pairs: Block,
    embed: Block,
    hidden: Block,
    tiles: Block,
    width: Block,
    height: Block,
    keep_scale: Block,
) -> None:
    padded = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    row, column = padded // width, padded % width
    offsets = row * embed + column
    of_pair, of_unit = (row < pairs) & (column < embed), (row < hidden) & (column < embed)
    inward = widen(tl.load(input_aware + offsets, of_pair, 0.0))
    outward = widen(tl.load(output_aware + offsets, of_pair, 0.0))
    w = widen(tl.load(weight + offsets, of_unit, 0.0))
    b = widen(tl.load(bias + row, of_unit, 0.0))
    h = widen(tl.load(projection + row, of_unit, 0.0))

    tl.store(arrivals + padded, 0, padded < tiles)
    tl.store(aware + padded + row * width, inward, row < pairs)
    tl.store(aware + padded + row * width + width, keep_scale * outward, row < pairs)
    plane, inside = height * width, row < height
    tl.store(layer + row, b, inside & (column == 0))
    tl.store(layer + height + row, h, inside & (column == 0))
    if forward_weight.dtype.element_ty == tl.float32:
        w_high, w_low = split_tf32(w)
        tl.store(forward_weight + padded, tl.where(w == w, w_high, w), inside)
        tl.store(forward_weight + plane + padded, w_low, inside)
    else:
        store(forward_weight + padded, w, inside)
    tl.store(scaled_weight + padded, h * w, inside)
    high, middle, low = split_bfloat16(h * w, weight.dtype.element_ty == tl.bfloat16)
    tl.store(scaled_parts + padded, high, inside)
    tl.store(scaled_parts + plane + padded, middle, inside)
    tl.store(scaled_parts + 2 * plane + padded, low, inside)
