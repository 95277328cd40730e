// z and s of every slot of a panel, with the samples in the lanes.
//
// A strip is one vector's worth of samples in one field, turned on its side: a vector for each
// column. A row is turned once and then serves all its m - 1 pairs, and no arithmetic crosses
// lanes.
#pragma once

#include <limits>

#include "cpu/attention.h"
#include "cpu/keep.h"

namespace iofm::cpu {
namespace {

// Walks the slots in order, a strip at a time.
template <typename T>
struct StripCursor {
  int pair = 0, first = 0, second = 1, sample = 0;

  void next(const Panel<T>& panel) {
    if ((sample += kLanes<T>) < panel.samples) return;
    sample = 0;
    ++pair;
    if (++second == panel.fields) second = ++first + 1;
  }
};

template <typename T>
inline T* strip_of(const Network<T>& network, const Panel<T>& panel, T* strips, int field,
                   int sample) {
  return strips + int64_t(field * panel.samples + sample) * network.stride;
}

template <typename T>
void turn_rows(const Network<T> network, const Panel<T> panel, T* strips) {
  for (int sample = 0; sample < panel.samples; sample += kLanes<T>) {
    for (int field = 0; field < panel.fields; ++field) {
      const int32_t* row_of = panel.row_of + field * panel.capacity + sample;
      T* strip = strip_of(network, panel, strips, field, sample);
      for (int column = 0; column < network.width; column += kLanes<T>) {
        Vec<T> square[kLanes<T>];
        IOFM_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
          square[i] = load(panel.rows[row_of[i]] + column);
        }
        transpose<T>(square);
        IOFM_UNROLL for (int i = 0; i < kLanes<T>; ++i, strip += kLanes<T>) store(strip, square[i]);
      }
    }
  }
}

// For one strip of one pair: X into `inputs`, and s. Columns go in couples, as dropout's bits do.
template <typename T, bool kLogits, bool kDropout>
IOFM_ALWAYS_INLINE inline Vec<T> form_strip(const Network<T>& network, const Panel<T>& panel,
                                            T* strips, StripCursor<T> at, T* inputs) {
  const T* first = strip_of(network, panel, strips, at.first, at.sample);
  const T* second = strip_of(network, panel, strips, at.second, at.sample);
  const T* input_aware = network.input_aware + at.pair * network.width;
  const T* output_aware = network.output_aware + at.pair * network.width;
  Vec<T> sums[4] = {};
  for_each_chunk<2>(ceil_div(network.embed, 2), [&](auto couples, int couple) IOFM_ALWAYS_INLINE {
    Vec<T> even;
    IOFM_UNROLL for (int c = 0; c < 2 * decltype(couples)::value; ++c) {
      const int64_t column = 2 * couple + c;
      Vec<T> product = load(first + column * kLanes<T>) * load(second + column * kLanes<T>);
      const Vec<T> input = as_network_input(product) * input_aware[column];
      if (c % 2 == 0) even = input;
      if (kLogits && c % 2)
        store_columns(inputs, ForwardTiling<T>::kItems, column - 1, even, input);
      if (kDropout) {
        product = keep_samples(network, panel.sample_keys + at.sample, at.pair, couple + c / 2,
                               c % 2, product);
      }
      sums[c] += product * output_aware[column];
    }
  });
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) * network.keep_scale;
}

template <typename T, bool kLogits, bool kDropout>
void score_strips(const Network<T> network, const Panel<T> panel, const Workspace<T> workspace,
                  T* logits, uint16_t* bits, T* pair_scores) {
  StripCursor<T> at;
  const auto form = [&](int start, int count) {
    for (int offset = 0; offset < count; offset += kLanes<T>, at.next(panel)) {
      T* inputs = kLogits ? workspace.by_column + offset : nullptr;
      store(pair_scores + start + offset,
            form_strip<T, kLogits, kDropout>(network, panel, workspace.strips, at, inputs));
    }
  };
  const int slots = panel.pairs * panel.samples;
  if (!kLogits) return form(0, slots);
  apply_network(network, slots / kPack, form, workspace.by_column, logits, bits);
}

// Overwrites the dead slots of an array [pairs, samples].
template <typename T>
void fill_dead(const Panel<T> panel, T* by_slot, T value) {
  for (StripCursor<T> at; at.pair < panel.pairs; at.next(panel), by_slot += kLanes<T>) {
    const auto rows_of = [&](int field) {
      return load_as<Vec<T, int32_t>>(panel.row_of + field * panel.capacity + at.sample);
    };
    const auto dead = (rows_of(at.first) | rows_of(at.second)) == kAbsent;
    store(by_slot,
          __builtin_convertvector(dead, Vec<T, Int<T>>) ? splat<Vec<T>>(value) : load(by_slot));
  }
}

template <typename T>
void score_panel(const Network<T>& network, const Panel<T>& panel, const Workspace<T>& workspace,
                 T* logits, uint16_t* bits, T* pair_scores) {
  const auto score =
      logits ? (panel.sample_keys ? score_strips<T, true, true> : score_strips<T, true, false>)
             : (panel.sample_keys ? score_strips<T, false, true> : score_strips<T, false, false>);
  turn_rows(network, panel, workspace.strips);
  score(network, panel, workspace, logits, bits, pair_scores);
  if (panel.all_live) return;
  if (logits) fill_dead(panel, logits, -std::numeric_limits<T>::infinity());
  fill_dead(panel, pair_scores, T(0));
}

}  // namespace
}  // namespace iofm::cpu
