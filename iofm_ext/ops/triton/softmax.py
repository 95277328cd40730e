"""The online softmax over a sample's pairs, as four numbers: (peak, mass, centre, rest).

mass is the sum of exp(z - peak), and y is centre + rest. Backward takes s - y, which cancels, so
`rest` keeps what `centre` loses to rounding. In memory they are [4, stride]. A finished softmax has
1 / mass in place of mass.
"""

import triton
import triton.language as tl
from triton.language import tensor as Block

DEAD = tl.constexpr(float("-inf"))  # the logit of a pair with an absent field, whose s is 0
_LOWEST = tl.constexpr(-3.4e38)  # finite, so that DEAD - peak is not NaN


@triton.jit
def empty_softmax(samples: Block) -> Block:
    zeros = tl.zeros(samples.shape, tl.float32)
    return zeros + _LOWEST, zeros, zeros, zeros


@triton.jit
def merge(one: Block, other: Block) -> Block:
    rise = other[0] - one[0]
    decay = tl.exp(-tl.abs(rise))
    own, added = one[1] * tl.where(rise > 0, decay, 1.0), other[1] * tl.where(rise > 0, 1.0, decay)
    mass = own + added
    # y moves from the heavier side's, so that one pair with all the attention gives its own s.
    swap = added > own
    start, rest = tl.where(swap, other[2], one[2]), tl.where(swap, other[3], one[3])
    gap = (other[2] - one[2]) + (other[3] - one[3])
    shift = rest + gap * tl.where(swap, -own, added) / tl.where(mass == 0, 1.0, mass)
    centre = start + shift
    return tl.where(rise > 0, other[0], one[0]), mass, centre, shift - (centre - start)


@triton.jit
def finished(softmax: Block) -> Block:
    peak, mass, centre, rest = softmax
    return peak, 1 / tl.where(mass == 0, 1.0, mass), centre, rest


@triton.jit
def store_softmax(target: Block, stride: Block, inside: Block, softmax: Block) -> None:
    for part in tl.static_range(4):
        tl.store(target + part * stride, softmax[part], inside)


@triton.jit
def load_softmax(source: Block, stride: Block, inside: Block) -> Block:
    return (
        tl.load(source, inside, _LOWEST),
        tl.load(source + stride, inside, 0.0),
        tl.load(source + 2 * stride, inside, 0.0),
        tl.load(source + 3 * stride, inside, 0.0),
    )


@triton.jit
def load_softmax_at_once(source: Block, stride: Block, inside: Block) -> Block:
    """For a loop that loads ahead, where each load has its own addresses. 0 where not `inside`."""
    numbers = tl.load(source[:, None] + tl.arange(0, 4)[None, :] * stride, inside[:, None], 0.0)
    even, odd = tl.split(tl.reshape(numbers, source.shape[0], 2, 2))
    peak, centre = tl.split(even)
    mass, rest = tl.split(odd)
    return peak, mass, centre, rest


@triton.jit
def attend(softmax: Block, z: Block, s: Block) -> tuple[Block, Block]:
    """A pair's a, and dy/dz = a (s - y)."""
    peak, inverse_mass, centre, rest = softmax
    a = tl.exp(z - peak) * inverse_mass
    return a, a * ((s - centre) - rest)
