// What the driver (interaction.cpp) and the vector loops (loops.cpp) share.
//
// A tile is a range of samples, and a slot is one (pair, sample) of it. The loops take a tile in
// one of two shapes, whether it comes from dense input or from a table:
//
// - As items. An item is two embedding rows and a pair. It stands for one live slot or, where a
//   batch repeats itself, for all slots that hold the same two rows.
// - As a panel: every slot, with the samples in a vector's lanes. That skips nothing, but it has no
//   cost for each slot beyond the arithmetic, which decides where the network is narrow. Backward
//   takes a panel's slots as items, one for each.
#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace iofm::cpu {

// Items go through the attention network in packs, and one uint16_t holds a pack's ReLU bits at
// one hidden unit.
constexpr int kPack = 16;
constexpr int kMaxPacksAtOnce = 3;
// Backward multiplies by the bits in chunks of this many source rows; see bit_product.h.
constexpr int kChunkRows = 32;
constexpr int kCoarseColumns = 64;  // at a time, for bfloat16
// Or it sorts items into buckets, by the bits of a group of hidden units; see buckets.h.
constexpr int kMostGroupUnits = 8;
constexpr int kBucketBlockItems = 1024;
constexpr int kWidestSlice = 64;  // columns, on any instruction set
// In place of a row's number.
constexpr int kAbsent = -1;

using BFloat16 = uint16_t;  // the upper half of a float

template <typename Int>
static constexpr Int ceil_div(Int value, int64_t divisor) {
  return Int((value + divisor - 1) / divisor);
}

template <typename Int>
static constexpr Int round_up(Int value, int64_t multiple) {
  return Int(ceil_div(value, multiple) * multiple);
}

struct Item {
  int32_t first, second;  // rows of the tile
  int32_t pair;
  int32_t sample;  // within the tile; of no use in a listing of distinct items

  int slot(int samples) const { return pair * samples + sample; }
};

template <typename T>
struct Network {
  int embed;   // k
  int width;   // k in whole vectors; the row length of the three matrices, padded with zeros
  int stride;  // the row length of scratch matrices, chosen to spread them over the cache's sets
  int hidden;  // t
  int padded_hidden;        // t in whole packs
  int block_items;          // backward takes at most this many items at a time
  int groups, group_units;  // of the buckets; 0 for none
  bool coarse_tables;       // see bit_product.h
  const T* input_aware;
  const T* output_aware;
  const T* weight;
  const BFloat16* narrow_weight;  // only with Loops::bfloat16_products
  const T* bias;
  const T* projection;
  T inverse_temperature;
  T keep_scale;
  uint32_t drop_threshold;
  bool shared_dropout;
};

// Items in order of their pair.
template <typename T>
struct Items {
  const Item* list;
  int count;
  const T* const* rows;         // each of Network::width
  const uint32_t* sample_keys;  // null for no dropout
};

template <typename T>
struct Panel {
  int fields, pairs;
  int samples, capacity;  // both in whole packs; samples past the batch have no field
  bool all_live;
  const int32_t* row_of;        // [m, capacity]
  const T* const* rows;         // each of Network::width; rows[kAbsent] holds zeros
  const uint32_t* sample_keys;  // null for no dropout
};

// One thread's working memory, and its sums of the parameters' gradients.
template <typename T>
struct Workspace {
  T* by_item;            // [block_items, stride]
  T* by_column;          // [width, kMaxPacksAtOnce * kPack]
  T* strips;             // a panel's rows, [m, samples, stride]
  uint32_t* unit_picks;  // [block_items / kChunkRows, padded_hidden]
  uint32_t* item_picks;  // [chunks of t, block_items]
  T* buckets;  // two numbers for each pattern of each group and each column of whole slices
  uint32_t* bucket_offsets;  // [groups, kBucketBlockItems]
  T* const* grad_rows;       // one for each of the tile's rows, and for kAbsent
  T* grad_input_aware;       // [l, width]
  T* grad_output_aware;      // [l, width]
  T* gated_inputs;           // G = sum of g M outer X, [t, stride]
  double* gated_ones;        // c = sum of g M, [t]
};

// The loops, as compiled for one instruction set. Per-item arrays are padded to whole packs.
template <typename T>
struct Loops {
  int lanes;
  bool bfloat16_products;  // see bfloat16.h
  // Writes an item for each live slot of a pair, and returns their number. `with_dead` adds one for
  // each dead slot, with no row at all, for the other may hold a NaN. Reads and writes whole packs.
  int (*list_slots)(const int32_t* first_rows, const int32_t* second_rows, int pair, int samples,
                    bool with_dead, Item* items);
  // z with its bits [packs, padded_hidden], and s. Each of the three may be null.
  void (*score_items)(const Network<T>&, const Items<T>&, const Workspace<T>&, T* logits,
                      uint16_t* bits, T* pair_scores);
  // The same for arrays of slots, which are [pairs, samples]. Dead slots get z = -inf and s = 0.
  void (*score_panel)(const Network<T>&, const Panel<T>&, const Workspace<T>&, T* logits,
                      uint16_t* bits, T* pair_scores);
  // Adds to the workspace's gradients, given those of z (without the temperature) and of s.
  // Either may be null; with that of z, it takes up to Network::block_items.
  void (*differentiate_items)(const Network<T>&, const Items<T>&, const Workspace<T>&,
                              const T* grad_logits, const uint16_t* bits,
                              const T* grad_pair_scores);
  // With buckets, G is complete only once they have been emptied.
  void (*start_buckets)(const Network<T>&, const Workspace<T>&);
  void (*empty_buckets)(const Network<T>&, const Workspace<T>&);
  // Turns z into a in place, and writes y.
  void (*attend)(int pairs, int samples, T* logits, const T* pair_scores, T* scores);
  // pair_scores may be overwritten by its gradient.
  void (*differentiate_attention)(const Network<T>&, int pairs, int samples, const T* attention,
                                  const T* pair_scores, const T* grad_scores, T* grad_logits,
                                  T* grad_pair_scores);
  void (*fill)(T* target, T value, int count);
  void (*add)(T* target, const T* source, int64_t count);
  // Copies the first k columns of rows, times their scales unless those are null. The target's rows
  // are of k, which may be in place, or padded to whole vectors.
  void (*scale_rows)(const T* const* rows, const T* scales, int count, int embed, T* target,
                     int target_width);
  // Between rows of k bfloat16 numbers, and rows that are padded with zeros to `width`.
  void (*widen_rows)(const BFloat16* source, int rows, int embed, T* target, int width);
  void (*narrow_rows)(const T* source, int rows, int width, BFloat16* target, int embed);
  // Writes target = scale * source, and returns the dot product of source and weight.
  T (*scale_and_dot)(T* target, const T* source, T scale, const T* weight, int count);
};

template <Isa kIsa, typename T>
Loops<T> loops();

}  // namespace iofm::cpu
