// One pair's slots as items, a vector of samples at a time.
#pragma once

#include "cpu/simd.h"
#include "cpu/work.h"

namespace iofm::cpu {
namespace {

using Numbers = Vec<float, int32_t>;
constexpr int kNumberLanes = kLanes<float>;

// Lanes of a and b in turn, kBlock at a time: from their first halves, or from their second.
template <int kBlock, bool kSecond, int... kLane>
inline Numbers weave(Numbers a, Numbers b, std::integer_sequence<int, kLane...>) {
  return IOFM_SHUFFLE(Numbers, a, b,
                      (kLane / (2 * kBlock) * kBlock + kLane % kBlock + kSecond * kNumberLanes / 2 +
                       (kLane & kBlock ? kNumberLanes : 0))...);
}

inline void store_items(Numbers first, Numbers second, int pair, Numbers samples, Item* items) {
  constexpr std::make_integer_sequence<int, kNumberLanes> lanes;
  const Numbers pairs = splat<Numbers>(pair);
  const Numbers rows[2] = {weave<1, false>(first, second, lanes),
                           weave<1, true>(first, second, lanes)};
  const Numbers slots[2] = {weave<1, false>(pairs, samples, lanes),
                            weave<1, true>(pairs, samples, lanes)};
  IOFM_UNROLL for (int half = 0; half < 2; ++half, items += kNumberLanes / 2) {
    store(&items[0].first, weave<2, false>(rows[half], slots[half], lanes));
    store(&items[kNumberLanes / 4].first, weave<2, true>(rows[half], slots[half], lanes));
  }
}

int list_slots(const int32_t* first_rows, const int32_t* second_rows, int pair, int samples,
               bool with_dead, Item* items) {
  int count = 0;
  for (int sample = 0; sample < samples; sample += kNumberLanes) {
    const Numbers first = load_as<Numbers>(first_rows + sample);
    const Numbers second = load_as<Numbers>(second_rows + sample);
    const Numbers numbers = lane_numbers<float, int32_t>() + sample, dead = (first | second) >> 31;
    if (with_dead) {
      store_items(first | dead, second | dead, pair, numbers, items + sample);
      count += kNumberLanes;
      continue;
    }
#ifdef __AVX512F__
    const __mmask16 live = _mm512_testn_epi32_mask(__m512i(dead), __m512i(dead));
    const auto packed = [live](Numbers lanes) {  // the zeroing form waits for its target on Zen
      return Numbers(_mm512_mask_compress_epi32(__m512i(lanes), live, __m512i(lanes)));
    };
    store_items(packed(first), packed(second), pair, packed(numbers), items + count);
    count += __builtin_popcount(live);
#else
    for (int b = sample; b < sample + kNumberLanes; ++b) {
      items[count] = {first_rows[b], second_rows[b], pair, b};
      count += (first_rows[b] | second_rows[b]) != kAbsent;
    }
#endif
  }
  return count;
}

}  // namespace
}  // namespace iofm::cpu
