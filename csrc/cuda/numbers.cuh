// The four element types, short vectors of them, and sums across lanes.
#pragma once

#include <type_traits>

#include "cuda/plan.h"
#include "cuda/ptx.cuh"

#define IOFM_DEVICE __device__ __forceinline__

namespace iofm::cuda {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <typename T>
using Sum = std::conditional_t<sizeof(T) == 8, double, float>;

template <typename T>
constexpr DType kDType = std::is_same_v<T, float>      ? DType::kFloat32
                         : std::is_same_v<T, double>   ? DType::kFloat64
                         : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                                       : DType::kFloat16;

template <typename T, Math kMath>
constexpr bool kIsBuilt =
    std::is_same_v<T, double> ||
    (kMath == Math::kCores ? ptx::kBuildsCoreKernels : ptx::kBuildsTensorKernels);

// Moved by one wide instruction.
template <typename T, int kCount>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Vector {
  T at[kCount];
};
template <typename T>
using Couple = Vector<T, 2>;
template <typename T>
using Quad = Vector<T, 4>;

template <typename Number>
IOFM_DEVICE Quad<Number> operator*(Quad<Number> a, Quad<Number> b) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a.at[i] *= b.at[i];
  return a;
}

IOFM_DEVICE float widen(float x) { return x; }
IOFM_DEVICE double widen(double x) { return x; }
IOFM_DEVICE float widen(BFloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }
IOFM_DEVICE float widen(Float16 x) { return ptx::from_float16(x.bits); }

template <typename T>
IOFM_DEVICE T narrow(Sum<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {  // by hand, because sm_75 has no such instruction
    const uint32_t bits = __float_as_uint(x);
    return {uint16_t(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {ptx::to_float16(x)};
  } else {
    return x;
  }
}

// An element of an input. The read-only path lets the compiler move the load above stores.
template <typename T>
IOFM_DEVICE T read(const void* array, int64_t index) {
  if constexpr (sizeof(T) == 2) {
    return {__ldg(static_cast<const uint16_t*>(array) + index)};
  } else {
    return __ldg(static_cast<const T*>(array) + index);
  }
}

template <typename T>
IOFM_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

template <typename T>
IOFM_DEVICE T from_lane(T x, int lane) {
  return __shfl_sync(0xffffffffu, x, lane);
}

template <typename T>
IOFM_DEVICE T from_lane_xor(T x, int distance) {
  return __shfl_xor_sync(0xffffffffu, x, distance);
}

// A thread's place in its block, and in the mma layouts of ptx.cuh.
struct Place {
  int lane = threadIdx.x % kWarp;
  int warp = from_lane(int(threadIdx.x / kWarp), 0);  // tells the compiler that it is uniform
  int group = lane / 4;
  int member = lane % 4;
};

// Of four lanes that lie kApart from each other, number i gets their sum of x[i], in three shuffles
// rather than eight.
template <int kApart = 1, typename T>
IOFM_DEVICE T sum_over_four(const T (&x)[4], int number) {
  const bool odd = number & 1, upper = number & 2;
  const T low = (odd ? x[1] : x[0]) + from_lane_xor(odd ? x[0] : x[1], kApart);
  const T high = (odd ? x[3] : x[2]) + from_lane_xor(odd ? x[2] : x[3], kApart);
  return (upper ? high : low) + from_lane_xor(upper ? low : high, 2 * kApart);
}

template <typename T>
IOFM_DEVICE T sum_over_groups(T x) {
#pragma unroll
  for (int distance = 4; distance < kWarp; distance *= 2) x += from_lane_xor(x, distance);
  return x;
}

}  // namespace iofm::cuda
