// What forward leaves for backward.
#pragma once

#include <algorithm>

#include "cpu/work.h"
#include "problem.h"

namespace iofm::cpu {

// Forward chooses it in plan.h, and backward must follow it.
struct Plan {
  int32_t tile_samples;
  bool merge_rows;  // backward sums the gradients of a tile's repeated table rows
  bool score_repeats_once;
  bool as_panels;  // or else as items
};

// A call uses no more threads, for the state's size allows for each to have a tile that is not
// whole packs of samples.
constexpr int kMaxThreads = 256;

// Past this many slots backward computes s again, which is cheap and saves a third of the state.
constexpr int64_t kMostKeptPairScores = 1 << 20;

// The state takes fixed + per_pack * n + per_kept_pack * min(n, most_kept_packs) bytes, for n packs
// of slots. Python does that sum, because it may know the batch size only as a symbol.
struct StateSize {
  int64_t fixed, per_pack, per_kept_pack, most_kept_packs;
};

constexpr int kStateHeaderBytes = 64;

inline StateSize state_size(int hidden, int number_bytes) {
  const int64_t bits = sizeof(uint16_t) * round_up(hidden, kPack), numbers = kPack * number_bytes;
  // Each thread's tile may end in a part of a pack.
  return {kStateHeaderBytes + kMaxThreads * bits, numbers + bits, numbers,
          kMostKeptPairScores / kPack};
}

// Tile follows tile in each array, and a panel pads the batch to whole packs.
template <typename T>
struct State {
  Plan* plan;
  T* attention;    // [B l]; a tile is [pairs, samples]
  T* pair_scores;  // likewise, up to kMostKeptPairScores
  uint16_t* bits;  // a tile is [packs of items, padded_hidden], with room for one item per slot

  State(void* memory, const Problem& problem) {
    const int64_t slots = round_up(problem.batch, kPack) * problem.pairs;
    plan = static_cast<Plan*>(memory);
    attention = reinterpret_cast<T*>(static_cast<char*>(memory) + kStateHeaderBytes);
    pair_scores = attention + slots;
    bits = reinterpret_cast<uint16_t*>(pair_scores + std::min(slots, kMostKeptPairScores));
  }

  // Null if the tile with these slots does not keep its s.
  T* kept_pair_scores(int64_t first_slot, int slots) const {
    return first_slot + slots <= kMostKeptPairScores ? pair_scores + first_slot : nullptr;
  }
};

}  // namespace iofm::cpu
