// Dropout on a vector: of one item's elements, or of one element in a panel's samples.
#pragma once

#include "cpu/simd.h"
#include "cpu/work.h"
#include "dropout.h"

namespace iofm::cpu {
namespace {

template <typename T>
class Keeper {
  using Words = Vec<T, uint32_t>;

 public:
  Keeper(const Network<T>& network, const Items<T>& items)
      : sample_keys_(items.sample_keys), shared_(network.shared_dropout) {
    const Words lanes = lane_numbers<T, uint32_t>(), shifts = (lanes & 1) * 16;
    couples_ = lanes >> 1;
    halves_ = 0xffffu << shifts;
    thresholds_ = network.drop_threshold << shifts;
  }

  uint32_t key(const Item& item) const {
    return dropout_pair_key(sample_keys_[item.sample], shared_ ? 0 : item.pair);
  }

  // Zeroes the dropped ones among the elements from `column` on.
  Vec<T> keep(uint32_t key, int column, Vec<T> vector) const {
    const auto kept = (dropout_word(key + column / 2, couples_) & halves_) >= thresholds_;
    return __builtin_convertvector(kept, Vec<T, Int<T>>) ? vector : Vec<T>{};
  }

 private:
  const uint32_t* sample_keys_;
  bool shared_;
  Words couples_, halves_, thresholds_;
};

// Zeroes the samples that drop element 2 * couple + odd of the pair.
template <typename T>
IOFM_ALWAYS_INLINE inline Vec<T> keep_samples(const Network<T>& network,
                                              const uint32_t* sample_keys, int pair, int couple,
                                              bool odd, Vec<T> vector) {
  // Keys and couple are only added up, so either may be the vector.
  const auto word = dropout_word(dropout_pair_key(couple, network.shared_dropout ? 0 : pair),
                                 load_as<Vec<T, uint32_t>>(sample_keys));
  const auto kept = (odd ? word : word << 16) >= network.drop_threshold << 16;
  return __builtin_convertvector(kept, Vec<T, Int<T>>) ? vector : Vec<T>{};
}

}  // namespace
}  // namespace iofm::cpu
