// What forward and backward must agree on: a slot's row, the dropout bits, and the saved state.
#pragma once

#include "cuda/softmax.cuh"

namespace iofm::cuda {

constexpr int kAbsent = -1;
constexpr int kPastTable = -2;

// A slot's place in [B, m]. Unsigned factors need no register for their sign.
IOFM_DEVICE int64_t slot_at(const Problem& problem, int64_t tile, int sample, int field) {
  return tile * uint32_t(kTile * problem.fields) + uint32_t(sample * problem.fields + field);
}

// The row of `problem.embeddings` that a slot reads, or one of the two marks above. The dense form
// counts from the tile's first row, so that 32 bits suffice for any batch.
template <typename T>
IOFM_DEVICE int find_row(const Problem& problem, int64_t tile, int sample, int field) {
  if (tile * kTile + sample >= problem.batch) return kAbsent;
  const int local = sample * problem.fields + field;
  const int64_t slot = slot_at(problem, tile, sample, field);
  if (!problem.index) return !problem.mask || read<uint8_t>(problem.mask, slot) ? local : kAbsent;
  const int64_t row = read<int64_t>(problem.index, slot);
  if (row < 0 || (problem.values && widen(read<T>(problem.values, slot)) == 0)) return kAbsent;
  return row < problem.table_rows ? int(row) : kPastTable;
}

// Row 0 as find_row counts.
template <typename T>
IOFM_DEVICE const T* first_row(const Problem& problem, int64_t tile) {
  const int64_t rows = problem.index ? 0 : slot_at(problem, tile, 0, 0);
  return static_cast<const T*>(problem.embeddings) + rows * uint32_t(problem.embed);
}

// Of a slot that is present.
template <typename T>
IOFM_DEVICE Sum<T> slot_value(const Problem& problem, int64_t tile, int sample, int field) {
  if (!problem.values) return 1;
  return widen(read<T>(problem.values, slot_at(problem, tile, sample, field)));
}

// The position of (first, second), first < second, in torch.triu_indices order.
IOFM_DEVICE int pair_number(int fields, int first, int second) {
  return (first * (2 * fields - first - 1) >> 1) + second - first - 1;
}

IOFM_DEVICE uint32_t sample_key(const Problem& problem, int64_t sample) {
  return problem.seed ? dropout_sample_key(read<int64_t>(problem.seed, 0), sample) : 0;
}

// Whether dropout keeps columns 2 * couple and 2 * couple + 1.
IOFM_DEVICE Couple<bool> kept(const Problem& problem, uint32_t key, int pair, int couple) {
  const uint32_t pair_key = dropout_pair_key(key, problem.shared_dropout ? 0 : pair);
  const uint32_t word = dropout_word(pair_key, uint32_t(couple));
  const uint32_t threshold = problem.drop_threshold << 16;
  return {{word << 16 >= threshold, word >= threshold}};
}

// Two columns' share of s. Forward and backward add these up in the same tree, and so get the same
// bits: where one pair has all the attention, s - y must be exactly 0.
template <typename Number>
IOFM_DEVICE Number couple_score(Couple<Number> product, Couple<bool> keep, Number first_factor,
                                Number second_factor) {
  return fma(keep.at[1] ? product.at[1] : 0, second_factor,
             (keep.at[0] ? product.at[0] : 0) * first_factor);
}

// iofm_ext/ops/cuda.py computes the size of this.
template <typename Number>
struct State {
  // [tiles, l, 16]: a and a (s - y). Until a tile's softmax is complete, z and s.
  Couple<Number>* pairs;
  // In their place if backward rescores: [tiles, 16], and z [tiles, l, 16].
  Softmax<Number>* softmaxes;
  Number* logits;
  // [tiles, l, words, 32 lanes]. Bit relu_bit(n, half, e) of lane (group, member) says that unit
  // 32 word + 8 n + 2 member + e is on for sample group + 8 half: the layout of mma results.
  uint16_t* bits;

  static State in(void* memory, int64_t tiles, const Problem& problem) {
    const int64_t count = tiles * problem.pairs * kTile;
    State state{};
    if (memory && rescores(problem)) {
      state.softmaxes = static_cast<Softmax<Number>*>(memory);
      state.logits = reinterpret_cast<Number*>(state.softmaxes + tiles * kTile);
      state.bits = reinterpret_cast<uint16_t*>(state.logits + count);
    } else if (memory) {
      state.pairs = static_cast<Couple<Number>*>(memory);
      state.bits = reinterpret_cast<uint16_t*>(state.pairs + count);
    }
    return state;
  }
};

IOFM_DEVICE constexpr int relu_bit(int n, int half, int e) { return 8 * e + 2 * n + half; }

}  // namespace iofm::cuda
