// The softmax over a tile's pairs, and its derivative. Lanes are samples, so nothing crosses lanes.
// V is a vector of T or, for the last few samples, T itself.
#pragma once

#include <limits>

#include "cpu/simd.h"
#include "cpu/work.h"

namespace iofm::cpu {
namespace {

// exp(x) for x <= 0, to a rounding or two. It keeps NaN, and gives 0 in place of a subnormal.
template <typename T, typename V>
inline V exp_nonpositive(V x) {
  using Unsigned = std::make_unsigned_t<Int<T>>;
  using Bits = std::conditional_t<std::is_same_v<V, T>, Unsigned, Vec<T, Unsigned>>;
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
  constexpr int kDegree = sizeof(T) == 4 ? 7 : 13;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr T kRounder = T(3) * T(Unsigned(1) << (kMantissa - 1)) + kExponentBias;
  const V rounded = x * T(1.4426950408889634) + kRounder;
  const V n = rounded - kRounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const V rest = x - n * T(0.693359375) - n * T(-2.1219444005469058e-4);
  double coefficient = 1;
  IOFM_UNROLL for (int term = 2; term <= kDegree; ++term) coefficient /= term;
  V series = splat<V>(T(coefficient));
  IOFM_UNROLL for (int term = kDegree; term > 0; --term) {
    series = series * rest + T(coefficient *= term);
  }
  const Bits power = load_as<Bits>(&rounded) << kMantissa;
  return x < T(-0.69 * (kExponentBias - 2)) ? V{} : series * load_as<V>(&power);
}

// Kahan's summation: there may be 32,640 pairs.
template <typename V>
struct CarefulSum {
  V total{}, excess{};
  void add(V term) {
    const V corrected = term - excess, next = total + corrected;
    excess = (next - total) - corrected;
    total = next;
  }
};

template <typename T, typename Body>
inline void for_each_column(int samples, Body body) {
  int sample = 0;
  for (; sample + kLanes<T> <= samples; sample += kLanes<T>) body(Vec<T>{}, sample);
  for (; sample < samples; ++sample) body(T{}, sample);
}

// Dead slots hold z = -inf and s = 0.
template <typename T>
void attend(int pairs, int samples, T* logits, const T* pair_scores, T* scores) {
  const int slots = pairs * samples;
  for_each_column<T>(samples, [&](auto zero, int sample) {
    using V = decltype(zero);
    constexpr T kLowest = std::numeric_limits<T>::lowest();
    V peak = splat<V>(kLowest);
    for (int slot = sample; slot < slots; slot += samples) {
      const V logit = load_as<V>(logits + slot);
      peak = logit > peak ? logit : peak;
    }
    CarefulSum<V> norm, score;
    for (int slot = sample; slot < slots; slot += samples) {
      const V weight = exp_nonpositive<T>(load_as<V>(logits + slot) - peak);
      store(logits + slot, weight);
      norm.add(weight);
      score.add(weight * load_as<V>(pair_scores + slot));
    }
    const V inverse = norm.total == zero ? zero : T(1) / norm.total;
    for (int slot = sample; slot < slots; slot += samples) {
      const V weight = load_as<V>(logits + slot);
      store(logits + slot, weight == zero ? zero : weight * inverse);  // which may be NaN
    }
    store(scores + sample, score.total * inverse);
  });
}

template <typename T>
void differentiate_attention(const Network<T>& network, int pairs, int samples, const T* attention,
                             const T* pair_scores, const T* grad_scores, T* grad_logits,
                             T* grad_pair_scores) {
  const int slots = pairs * samples;
  const T inverse_temperature = network.inverse_temperature, keep_scale = network.keep_scale;
  for_each_column<T>(samples, [&](auto zero, int sample) {
    using V = decltype(zero);
    const auto mean_above = [&](V base) {
      V sums[4] = {};  // one chain of additions would wait on itself
      for_each_chunk<4>(pairs, [&](auto count, int pair) IOFM_ALWAYS_INLINE {
        IOFM_UNROLL for (int i = 0; i < decltype(count)::value; ++i) {
          const int slot = (pair + i) * samples + sample;
          sums[i] += load_as<V>(attention + slot) * (load_as<V>(pair_scores + slot) - base);
        }
      });
      return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    };
    // s - y cancels when the s are alike, so the mean is taken out twice.
    const V mean = mean_above(zero), remainder = mean_above(mean);
    const V grad_score = load_as<V>(grad_scores + sample);
    for (int slot = sample; slot < slots; slot += samples) {
      const V share = load_as<V>(attention + slot);
      const V weight = grad_score * share;
      const V centred = (load_as<V>(pair_scores + slot) - mean) - remainder;
      // No NaN may reach a dead slot.
      store(grad_logits + slot, share == zero ? zero : weight * centred * inverse_temperature);
      store(grad_pair_scores + slot, share == zero ? zero : weight * keep_scale);
    }
  });
}

}  // namespace
}  // namespace iofm::cpu
