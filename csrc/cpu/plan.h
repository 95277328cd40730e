// How a call is cut up, into tiles of samples and groups of pairs, and which loops it takes.
#pragma once

#include <algorithm>

#include "cpu/listing.h"
#include "cpu/state.h"

namespace iofm::cpu {

// Rough cycles of forward plus backward, with 16 lanes. They steer only choices that change no more
// than the rounding.
constexpr int64_t kRepeatSearchCycles = 24;  // per slot
constexpr int64_t kCyclesWorthAThread = 40000;

inline double item_cycles(const Problem& problem) {
  const int vectors = ceil_div(problem.embed, 16);
  return 12 + vectors * (14 + 0.5 * problem.hidden) + problem.embed * problem.hidden / 30.0;
}

// A panel turns each row once, and items turn each product.
inline double panel_slot_cycles(const Problem& problem) {
  return item_cycles(problem) - 3 -
         6 * ceil_div(problem.embed, 16) * (1 - 2.0 / (problem.fields - 1));
}

inline int useful_threads(const Problem& problem, int threads) {
  const double cycles = double(problem.batch) * problem.pairs * item_cycles(problem);
  // Each thread also clears and adds up gradients of its own.
  const double overhead = kCyclesWorthAThread + problem.embed * (problem.hidden + problem.pairs);
  const double most = std::min({cycles / overhead, double(problem.batch), double(kMaxThreads)});
  return std::clamp(int(most), 1, threads);
}

// Whole packs of pairs, so that no group but a tile's last ends in a part of a pack of slots.
inline int group_pairs(int samples) { return kPack * ceil_div(64, samples); }

inline int group_slots(const Problem& problem, int tile_samples) {
  return std::min(problem.pairs * tile_samples, kPack * (tile_samples + 64));  // at most
}

inline bool has_coarse_tables(const Problem& problem) {
  return problem.dtype == DType::kBFloat16 && problem.embed >= kCoarseColumns;
}

// Enough items for backward's tables of W to pay, or as many as the first-level cache holds.
inline int block_items(const Problem& problem) {
  const int for_each_unit = has_coarse_tables(problem) ? 4 : 2;  // which cost more
  const int items = std::max(for_each_unit * problem.hidden, 4096 / problem.embed);
  return round_up(std::clamp(items, 64, 512), kChunkRows);
}

// The hidden units in each group of backward's buckets, or 0 where the tables of bit_product.h cost
// less. Larger groups take fewer visits for each item, and longer to set up and to empty.
inline int group_units(const Problem& problem, int threads) {
  constexpr int kMostHidden = 64, kMostNumbers = 1 << 18;  // more would miss the second-level cache
  const double items = double(problem.batch) * problem.pairs / threads;
  int best = 0;
  const double unit_cycles = has_coarse_tables(problem) ? 0.35 : 0.5;
  double least = items * (8 + unit_cycles * problem.hidden) + 8 * problem.hidden;
  for (int units = 1; units <= kMostGroupUnits && problem.hidden <= kMostHidden; ++units) {
    const int groups = ceil_div(problem.hidden, units);
    const double cycles = groups * (4.5 * items + (6 << units));
    if (cycles < least && 2 * problem.embed * (groups << units) <= kMostNumbers) {
      best = units;
      least = cycles;
    }
  }
  return best;
}

// The largest tile up to `most` samples that gives each thread the same number of tiles.
inline int balanced_tile(const Problem& problem, int threads, int most) {
  const int64_t share = ceil_div(problem.batch, threads), tiles = ceil_div(share, most);
  const int samples = int(ceil_div(share, tiles));
  return tiles > 1 || samples > 4 * kPack ? round_up(samples, kPack) : samples;
}

// What a repeat saves. With dropout each copy still needs its own s.
inline double repeat_cycles(const Problem& problem) {
  return std::max(item_cycles(problem) - (problem.seed ? 8 + problem.embed : 0), 1.0);
}

// The share of a pair's slots that must be repeats for the search to pay.
inline double least_repeats(const Problem& problem) {
  return kRepeatSearchCycles / repeat_cycles(problem);
}

// The share of live slots, in some samples from all over the batch.
template <typename T>
double live_share(const Problem& problem) {
  if (!problem.index && !problem.mask) return 1;
  int64_t live = 0, slots = 0;
  for (int64_t sample = 0; sample < problem.batch; sample += ceil_div(problem.batch, 32)) {
    int present = 0;
    for (int field = 0; field < problem.fields; ++field) {
      present += is_present<T>(problem, sample * problem.fields + field);
    }
    live += present * (present - 1) / 2;
    slots += problem.pairs;
  }
  return double(live) / slots;
}

// The share of repeats among the table rows of the batch's first few samples.
template <typename T>
double row_repeats(const Problem& problem, const Loops<T>& loops, int samples, Arena& arena) {
  samples = int(std::min<int64_t>(samples, problem.batch));
  Tile<T> tile(problem, loops, samples, true, arena);
  tile.load(0, samples);
  int repeats = 0;
  for (int field = 0; field < problem.fields; ++field) repeats += tile.repeats(field);
  return double(repeats) / std::max(repeats + tile.row_count(), 1);
}

// Distinct items for each live slot of the first tile, judged on some of its pairs.
template <typename T>
double distinct_share(const Problem& problem, const Loops<T>& loops, int tile_samples,
                      Arena& arena) {
  const int samples = int(std::min<int64_t>(tile_samples, problem.batch));
  Tile<T> tile(problem, loops, samples, true, arena);
  Listing<T> listing(problem, loops, tile, samples, samples, true, arena);
  tile.load(0, samples);
  int64_t live = 1, distinct = 1;
  for (int pair = 0; pair < problem.pairs; pair += std::clamp(problem.pairs / 6, 1, 29)) {
    listing.list(pair, pair + 1, false);
    live += listing.items().count;
    listing.list_distinct(pair, pair + 1, least_repeats(problem));
    distinct += listing.items().count;
  }
  return double(distinct) / live;
}

template <typename T>
Plan choose_plan(const Problem& problem, const Loops<T>& loops, int threads, Arena& arena) {
  const int row_numbers = problem.fields * round_up(problem.embed, kPack);
  const auto tile_of = [&](int samples) {
    return balanced_tile(problem, threads, round_up(std::max(samples, 1), kPack));
  };
  const double live = live_share<T>(problem);
  const double items = live * item_cycles(problem) + (live < 1 ? 6 : 0);
  const double panels = panel_slot_cycles(problem) * round_up(problem.batch, kPack) / problem.batch;

  // Enough samples for a block of items, and more while their rows fit 64 KiB: the samples of one
  // pair share its overheads, which absent fields make unpredictable. A panel has few of those.
  const int least_samples = ceil_div(block_items(problem), problem.pairs);
  Plan plan{tile_of(std::max(least_samples, std::min(16384 / row_numbers, 64))), false, false,
            false};
  if (panels < items) {
    const int samples =
        tile_of(std::max(2 * problem.hidden / problem.pairs, std::min(4096 / row_numbers, 64)));
    plan = {round_up(samples, kPack), false, false, true};
  }
  if (!problem.index || problem.batch == 1) return plan;

  const double repeats = row_repeats<T>(problem, loops, 64, arena);
  plan.merge_rows = repeats > 0.1;
  // Larger tiles repeat more; the wider the network, the less it matters that they miss the cache.
  const int large =
      tile_of(std::min({16384 * problem.hidden / row_numbers, (1 << 20) / problem.pairs, 4096}));
  // The share of the live slots that must be repeats to beat the plan so far.
  const double excess = live * item_cycles(problem) + kRepeatSearchCycles - std::min(items, panels);
  const double least = excess / (live * repeat_cycles(problem));
  if (least < 1 && repeats > least / 4 &&
      (least < 0.03 || 1 - distinct_share<T>(problem, loops, large, arena) > least)) {
    return {large, true, true, false};
  }
  return plan;
}

}  // namespace iofm::cpu
