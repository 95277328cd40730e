// bfloat16: rows to and from float, and the attention network's products.
//
// Compiled with AVX512-BF16, the loops serve bfloat16 calls alone. A lane of X or W then holds a
// couple of columns, and one instruction multiplies both. Elsewhere X and W stay as they are.
#pragma once

#include "cpu/simd.h"
#include "cpu/work.h"

namespace iofm::cpu {
namespace {

#ifdef __AVX512BF16__
constexpr bool kBFloat16Products = true;

// A product of two bfloat16 numbers, rounded to one as PyTorch does: the same units then pass the
// ReLU. Beside 2^16 times itself, a number keeps 8 of its 24 bits.
inline Vec<float> as_network_input(Vec<float> product) {
  const Vec<float> shift = splat<Vec<float>>(65536.0f);
  return _mm512_fnmadd_ps(product, shift, _mm512_fmadd_ps(product, shift, product));
}

// Stores two neighbouring columns of X, of which the first is even.
inline void store_columns(float* columns, int64_t stride, int64_t column, Vec<float> even,
                          Vec<float> odd) {
  const auto lanes = lane_numbers<float, uint32_t>();
  const __m512i places = __m512i(lanes | (lanes + 16) << 16);
  store(columns + column / 2 * stride,
        Vec<float>(_mm512_permutexvar_epi16(places, __m512i(_mm512_cvtne2ps_pbh(odd, even)))));
}

inline Vec<float> multiply_add(Vec<float> sum, float factor, Vec<float> input) {
  return _mm512_dpbf16_ps(sum, __m512bh(input), __m512bh(_mm512_set1_ps(factor)));
}
#else
constexpr bool kBFloat16Products = false;

template <typename V>
inline V as_network_input(V product) {
  return product;
}

template <typename T>
inline void store_columns(T* columns, int64_t stride, int64_t column, Vec<T> even, Vec<T> odd) {
  store(columns + column * stride, even);
  store(columns + (column + 1) * stride, odd);
}

template <typename T>
inline Vec<T> multiply_add(Vec<T> sum, T factor, Vec<T> input) {
  return sum + factor * input;
}
#endif

// Calls body(place in rows of `embed`, place in rows of `width`, count) to cover all rows.
template <typename Body>
inline void for_each_stretch(int rows, int embed, int width, Body body) {
  if (embed == width) return body(0, 0, int64_t(rows) * embed);
  for (int64_t row = 0; row < rows; ++row) body(row * embed, row * width, embed);
}

template <typename T>
void widen_rows(const BFloat16* source, int rows, int embed, T* target, int width) {
  if (embed < width) std::memset(target, 0, sizeof(T) * rows * width);
  for_each_stretch(rows, embed, width, [&](int64_t from, int64_t to, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = uint32_t(source[from + i]) << 16;
      target[to + i] = load_as<float>(&bits);
    }
  });
}

// To the nearest, and ties to even.
template <typename T>
void narrow_rows(const T* source, int rows, int width, BFloat16* target, int embed) {
  for_each_stretch(rows, embed, width, [&](int64_t to, int64_t from, int64_t count) {
    int64_t i = 0;
#ifdef __AVX512BF16__
    for (; i + kLanes<T> <= count; i += kLanes<T>) {
      store(target + to + i, __m256i(_mm512_cvtneps_pbh(load(source + from + i))));
    }
#endif
    for (; i < count; ++i) {
      const float number = source[from + i];
      const uint32_t bits = load_as<uint32_t>(&number);
      target[to + i] = (number != number ? 0x7fc00000u : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
  });
}

}  // namespace
}  // namespace iofm::cpu
