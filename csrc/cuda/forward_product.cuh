// Forward's product X W^T over one slice, for two pairs of a tile at once: 32 rows share each
// load of W.
//
// A sum over k does not depend on the order of the columns, so member i of a group takes columns
// 4 i to 4 i + 3 of both X and W. Each is then one wide load, and W needs no packing.
#pragma once

#include "cuda/numbers.cuh"

namespace iofm::cuda {

// Four 16-bit numbers, kept as the two registers that mma takes.
template <typename T>
struct PackedQuad : Couple<uint32_t> {};

template <typename T>
IOFM_DEVICE PackedQuad<T> operator*(PackedQuad<T> a, PackedQuad<T> b) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    a.at[i] = std::is_same_v<T, BFloat16> ? ptx::multiply_bfloat16x2(a.at[i], b.at[i])
                                          : ptx::multiply_float16x2(a.at[i], b.at[i]);
  }
  return a;
}

template <typename T>
IOFM_DEVICE Quad<Sum<T>> widen(Quad<T> x) {
  return {{widen(x.at[0]), widen(x.at[1]), widen(x.at[2]), widen(x.at[3])}};
}

template <typename T>
IOFM_DEVICE Quad<float> widen(PackedQuad<T> x) {
  return widen(Quad<T>{{{uint16_t(x.at[0])},
                        {uint16_t(x.at[0] >> 16)},
                        {uint16_t(x.at[1])},
                        {uint16_t(x.at[1] >> 16)}}});
}

// A lane's four columns of a staged row, in the form that the product takes them.
template <Math kMath, typename T>
IOFM_DEVICE auto load_columns(const T* columns) {
  if constexpr (kMath != Math::kCores && sizeof(T) == 2) {
    return *reinterpret_cast<const PackedQuad<T>*>(columns);
  } else {
    return widen(*reinterpret_cast<const Quad<T>*>(columns));
  }
}

// x as high + low, each with TF32's 11 bits; the tensor core ignores the rest of `low`.
template <Math kMath>
struct Tf32Columns {
  uint32_t high[4], low[4];

  IOFM_DEVICE explicit Tf32Columns(Quad<float> x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kMath == Math::kTf32) {
        high[i] = ptx::to_tf32(x.at[i]);
      } else {  // shorter than cvt. It may lose a NaN, but `low` keeps it
        high[i] = (__float_as_uint(x.at[i]) + 0x1000u) & 0xffffe000u;
        low[i] = __float_as_uint(x.at[i] - __uint_as_float(high[i]));
      }
    }
  }
};

// One slice is two TF32 instructions deep.
IOFM_DEVICE void add_tf32_slice(float (&c)[4], const uint32_t (&upper)[4],
                                const uint32_t (&lower)[4], const uint32_t (&w)[4]) {
  ptx::mma_tf32(c, {upper[0], lower[0], upper[1], lower[1]}, w[0], w[1]);
  ptx::mma_tf32(c, {upper[2], lower[2], upper[3], lower[3]}, w[2], w[3]);
}

// In all of these, x[pair][half] are the lane's columns of sample group + 8 half, and sums[pair][n]
// is an mma result for units 8 n to 8 n + 7. weight_at(n) gives its columns of unit 8 n + group.

template <Math kMath, int kTiles, typename WeightAt>
IOFM_DEVICE void add_tensor_product(float (&sums)[2][kTiles][4], const Quad<float> (&x)[2][2],
                                    WeightAt weight_at) {
  using Split = Tf32Columns<kMath>;
  const Split a[2][2] = {{Split(x[0][0]), Split(x[0][1])}, {Split(x[1][0]), Split(x[1][1])}};
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    const Split w(weight_at(n));
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const Split &upper = a[pair][0], &lower = a[pair][1];
      if constexpr (kMath == Math::kTf32) {
        add_tf32_slice(sums[pair][n], upper.high, lower.high, w.high);
      } else {  // mma truncates its sum, so small terms go first and the long sum stays outside
        float slice[4] = {};
        add_tf32_slice(slice, upper.low, lower.low, w.high);
        add_tf32_slice(slice, upper.high, lower.high, w.low);
        add_tf32_slice(slice, upper.high, lower.high, w.high);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[pair][n][i] += slice[i];
      }
    }
  }
}

template <Math kMath, int kTiles, typename T, typename WeightAt>
IOFM_DEVICE void add_tensor_product(float (&sums)[2][kTiles][4], const PackedQuad<T> (&x)[2][2],
                                    WeightAt weight_at) {
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    const PackedQuad<T> w = weight_at(n);
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t a[4] = {x[pair][0].at[0], x[pair][1].at[0], x[pair][0].at[1],
                             x[pair][1].at[1]};
      if constexpr (std::is_same_v<T, BFloat16>) {
        ptx::mma_bfloat16(sums[pair][n], a, w.at[0], w.at[1]);
      } else {
        ptx::mma_float16(sums[pair][n], a, w.at[0], w.at[1]);
      }
    }
  }
}

// The same result without tensor cores: the members of a group pass their columns round.
// `weights` is the warp's first staged row of W.
template <int kTiles, typename T>
IOFM_DEVICE void add_core_product(Sum<T> (&sums)[2][kTiles][4], const Quad<Sum<T>> (&x)[2][2],
                                  const T* weights, const Place& place) {
#pragma unroll 1
  for (int turn = 0; turn < 4; ++turn) {
    Quad<Sum<T>> passed[2][2];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      passed[i / 8][i / 4 % 2].at[i % 4] = from_lane_xor(x[i / 8][i / 4 % 2].at[i % 4], turn);
    }
    const T* columns = weights + 2 * place.member * kSlice + 4 * (place.member ^ turn);
#pragma unroll
    for (int unit = 0; unit < 2 * kTiles; ++unit) {
      const int n = unit / 2, e = unit % 2;
      const auto w = load_columns<Math::kCores>(columns + (8 * n + e) * kSlice);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int pair = i / 8, half = i / 4 % 2;
        sums[pair][n][2 * half + e] += passed[pair][half].at[i % 4] * w.at[i % 4];
      }
    }
  }
}

}  // namespace iofm::cuda
