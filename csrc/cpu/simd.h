// Vectors of the widest size that this translation unit is compiled for. Everything here and in the
// headers built on it has internal linkage, so that the linker never mixes instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define IOFM_UNROLL _Pragma("GCC unroll 16")
#define IOFM_ALWAYS_INLINE __attribute__((always_inline))
#ifdef __clang__
#define IOFM_SHUFFLE(Lanes, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define IOFM_SHUFFLE(Lanes, a, b, ...) __builtin_shuffle(a, b, Lanes{__VA_ARGS__})
#endif

namespace iofm::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <typename Element, int kCount>
struct VectorOf {
  typedef Element type __attribute__((vector_size(kCount * sizeof(Element))));
};

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <typename T>
using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
// One Element for each lane of a vector of T.
template <typename T, typename Element = T>
using Vec = typename VectorOf<Element, kLanes<T>>::type;

template <typename V>
inline V load_as(const void* source) {
  V vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <typename T>
inline Vec<T> load(const T* source) {
  return load_as<Vec<T>>(source);
}

// Not memcpy, which the compiler must assume to overwrite pointers and sizes too.
template <typename T, typename V>
inline void store(T* target, V vector) {
  typedef V Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(target) = vector;
}

// Fewer lanes than a whole vector; memory past them is not touched, and a load gives zeros there.
template <typename T>
inline Vec<T> load_first(const T* source, int count) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1 << count) - 1, source);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(source, __m256i(Vec<T, int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < count));
  }
#endif
  Vec<T> vector{};
  IOFM_UNROLL for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) vector[lane] = source[lane];
  }
  return vector;
}

template <typename T>
inline void store_first(T* target, Vec<T> vector, int count) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(target, (1 << count) - 1, vector);
#endif
  IOFM_UNROLL for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) target[lane] = vector[lane];
  }
}

template <typename T>
inline void add_to(T* target, Vec<T> vector) {
  store(target, load(target) + vector);
}

template <typename V, typename T>
inline V splat(T value) {
  return value - V{};  // unlike + 0, this changes no value, so it compiles to a broadcast
}

template <typename T, typename Element>
inline Vec<T, Element> lane_numbers() {
  Vec<T, Element> numbers{};
  IOFM_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Bit i is set where lane i of a comparison holds.
template <typename T>
inline unsigned lane_bits(Vec<T, Int<T>> comparison) {
#if defined(__AVX512F__)
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_movemask_ps(Vec<T>(comparison));
#elif defined(__SSE2__)
  if constexpr (sizeof(T) == 4) return _mm_movemask_ps(Vec<T>(comparison));
#endif
  unsigned bits = 0;
  IOFM_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) bits |= (comparison[lane] & 1) << lane;
  return bits;
}

// Returns relu(sum + bias), which keeps a NaN. Bit i of `on` is set where lane i passed.
template <typename T>
IOFM_ALWAYS_INLINE inline Vec<T> relu(Vec<T> sum, T bias, unsigned& on) {
  const Vec<T> threshold = splat<Vec<T>>(-bias);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) {
    on = _mm512_cmp_ps_mask(sum, threshold, _CMP_NLE_UQ);
    return _mm512_maskz_sub_ps(on, sum, threshold);
  }
#endif
  const auto passed = ~(sum <= threshold);
  on = lane_bits<T>(passed);
  return Vec<T>(passed & Vec<T, Int<T>>(sum - threshold));
}

// For each pattern of bits, all ones in the lanes whose bit is set. A look-up takes a third of the
// instructions that working it out does.
template <typename T>
struct LaneMasks {
  alignas(kVectorBytes) Int<T> of[1 << kLanes<T>][kLanes<T>] = {};
  constexpr LaneMasks() {
    for (int bits = 0; bits < 1 << kLanes<T>; ++bits) {
      for (int lane = 0; lane < kLanes<T>; ++lane) of[bits][lane] = -(bits >> lane & 1);
    }
  }
};

// Zeroes lane i where bit first + i is clear.
template <typename T>
inline Vec<T> select_lanes(const uint16_t& bits, int first, Vec<T> vector) {
  if constexpr (kLanes<T> > 8) {
#ifdef __AVX512F__
    return _mm512_maskz_mov_ps(bits, vector);
#endif
  } else {
    static constexpr LaneMasks<T> kMasks;
    using Mask = Vec<T, Int<T>>;
    const int byte = reinterpret_cast<const uint8_t*>(&bits)[first / 8];  // little-endian
    return Vec<T>(Mask(vector) & load_as<Mask>(kMasks.of[(byte >> first % 8) % (1 << kLanes<T>)]));
  }
}

// Adds `term` to lane i where bit first + i is set.
template <typename T, typename V>
inline V add_where(const uint16_t& bits, int first, V sum, V term) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float>>) {
    return _mm512_mask_add_ps(sum, bits, sum, term);
  } else if constexpr (sizeof(T) == 4) {
    return V(_mm512_mask_add_epi32(__m512i(sum), bits, __m512i(sum), __m512i(term)));
  }
#endif
  return sum + V(select_lanes<T>(bits, first, Vec<T>(term)));
}

// Of two rows cut into blocks of kBlock lanes: the even blocks of both (or the odd), alternating.
template <typename T, int kBlock, bool kOdd, int... kLane>
inline Vec<T> alternate(Vec<T> a, Vec<T> b, std::integer_sequence<int, kLane...>) {
  using Lanes [[maybe_unused]] = Vec<T, Int<T>>;
  return IOFM_SHUFFLE(Lanes, a, b,
                      (kLane + (kLane & kBlock ? kLanes<T> - kBlock : 0) + (kOdd ? kBlock : 0))...);
}

// Transposes a square of vectors in place. With kSum, leaves only the sum of the transposed rows,
// in rows[0]: lane i of it is the sum of the lanes of rows[i].
template <typename T, bool kSum = false, int kBlock = kLanes<T> / 2>
IOFM_ALWAYS_INLINE inline void transpose(Vec<T>* rows) {
  constexpr std::make_integer_sequence<int, kLanes<T>> lanes;
  IOFM_UNROLL for (int row = 0; row < (kSum ? kBlock : kLanes<T>); ++row) {
    if (row & kBlock) continue;
    const Vec<T> even = alternate<T, kBlock, false>(rows[row], rows[row + kBlock], lanes);
    const Vec<T> odd = alternate<T, kBlock, true>(rows[row], rows[row + kBlock], lanes);
    rows[row] = kSum ? even + odd : even;
    if (!kSum) rows[row + kBlock] = odd;
  }
  if constexpr (kBlock > 1) transpose<T, kSum, kBlock / 2>(rows);
}

template <typename T, int kBlock = kLanes<T> / 2>
inline T sum_lanes(Vec<T> vector) {
  vector +=
      alternate<T, kBlock, true>(vector, vector, std::make_integer_sequence<int, kLanes<T>>{});
  if constexpr (kBlock > 1) return sum_lanes<T, kBlock / 2>(vector);
  return vector[0];
}

// Covers [start, count) with calls of body(size, start), where size is a compile-time constant:
// kSize while that fits, then what is left.
template <int kSize, typename Body>
IOFM_ALWAYS_INLINE inline void for_each_chunk(int count, Body body, int start = 0) {
  for (; start + kSize <= count; start += kSize) body(std::integral_constant<int, kSize>{}, start);
  if constexpr (kSize > 1) {
    if (start < count) for_each_chunk<kSize - 1>(count, body, start);
  }
}

// Calls body(count) with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, typename Body>
IOFM_ALWAYS_INLINE inline void with_constant(int count, Body body) {
  for_each_chunk<kMost>(count, [&](auto constant, int) { body(constant); });
}

constexpr int smaller(int a, int b) { return a < b ? a : b; }

}  // namespace
}  // namespace iofm::cpu
