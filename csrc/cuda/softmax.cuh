// The online softmax with a scalar value.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/numbers.cuh"

namespace iofm::cuda {

IOFM_DEVICE float exponential(float x) { return expf(x); }
IOFM_DEVICE double exponential(double x) { return exp(x); }

IOFM_DEVICE float quotient(float x, float y) { return __fdividef(x, y); }
IOFM_DEVICE double quotient(double x, double y) { return x / y; }

// Over some of a sample's pairs. A dead pair has z = -infinity and s = 0.
template <typename Number>
struct alignas(16) Softmax {
  Number peak = sizeof(Number) == 8 ? -DBL_MAX : -FLT_MAX;  // finite, so z - peak is not NaN
  Number mass = 0;                                          // the sum of exp(z - peak)
  // y is their sum. s - y cancels, so y's rounding would leak into every gradient of the attention.
  Number centre = 0, rest = 0;

  IOFM_DEVICE void add(const Softmax& other) {
    const Number rise = other.peak - peak;
    const bool higher = rise > 0;
    const Number decay = exponential(higher ? -rise : rise);
    const Number own = higher ? mass * decay : mass;
    const Number added = higher ? other.mass : other.mass * decay;
    peak = higher ? other.peak : peak;
    mass = own + added;
    // y moves from the heavier side's, so that one pair with all the attention gives its own s.
    const bool swap = added > own;
    const Number start = swap ? other.centre : centre;
    const Number gap = (other.centre - centre) + (other.rest - rest);
    const Number shift =
        (swap ? other.rest : rest) + gap * quotient(swap ? -own : added, divisor());
    centre = start + shift;
    rest = shift - (centre - start);
  }

  IOFM_DEVICE Number divisor() const { return mass == 0 ? 1 : mass; }

  // A pair's a and a (s - y), where `scale` is 1 / divisor(), or a multiple of that.
  IOFM_DEVICE Couple<Number> attend(Number z, Number s, Number scale) const {
    const Number a = exponential(z - peak) * scale;
    return {{a, a * (s - centre - rest)}};
  }

  // parts is [count][16 samples].
  IOFM_DEVICE static Softmax merged(const Softmax* parts, int count) {
    Softmax whole;
#pragma unroll 4
    for (int i = 0; i < count; ++i) whole.add(parts[i * kTile + threadIdx.x % kTile]);
    return whole;
  }
};

}  // namespace iofm::cuda
