// What a thread does to a tile in both directions: it lists items, has the vector loops score them,
// and moves numbers between items and slots.
#pragma once

#include <utility>

#include "cpu/plan.h"

namespace iofm::cpu {

// What the threads of one call share.
template <typename T>
struct Call {
  const Problem& problem;
  Loops<T> loops;
  Network<T> network;
  Plan plan;

  int64_t tiles() const { return ceil_div(problem.batch, plan.tile_samples); }
  int tile_slots() const { return problem.pairs * plan.tile_samples; }
  int64_t row_bytes() const {  // of the embeddings and their gradient
    return problem.embed * (problem.dtype == DType::kBFloat16 ? sizeof(BFloat16) : sizeof(T));
  }
  int64_t bit_words(int items) const {
    return int64_t(ceil_div(items, kPack)) * network.padded_hidden;
  }
};

template <typename T>
class Worker {
 protected:
  Worker(const Call<T>& call, bool merge_rows, Arena& arena)
      : call_(call),
        tile_(call.problem, call.loops, call.plan.tile_samples, merge_rows, arena),
        listing_(call.problem, call.loops, tile_, call.plan.tile_samples,
                 group_slots(call.problem, call.plan.tile_samples), call.plan.score_repeats_once,
                 arena) {
    const int capacity = call.plan.tile_samples;
    slot_logits_ = arena.take<T>(call.tile_slots());
    slot_scores_ = arena.take<T>(call.tile_slots());
    by_sample_ = arena.take<T>(capacity);
    if (call.plan.as_panels) {
      workspace_.strips = arena.take<T>(call.problem.fields * capacity * call.network.stride);
    }
    const int slots = group_slots(call.problem, capacity);
    // A pack of room in front holds the element of dead slots, and keeps the rest aligned.
    item_logits_ = arena.take<T>(slots + 2 * kPack) + kPack;
    item_scores_ = arena.take<T>(slots + 2 * kPack) + kPack;
  }

  // The listing refers to the tile.
  Worker(const Worker&) = delete;

  // Loads a tile, and returns its number of samples without a panel's padding.
  int load(int64_t first_sample) {
    samples_ = int(std::min<int64_t>(call_.plan.tile_samples, call_.problem.batch - first_sample));
    tile_.load(first_sample, samples_);
    if (!call_.plan.as_panels) return samples_;
    panel_ = tile_.panel();
    return std::exchange(samples_, panel_.samples);
  }

  // Writes s of the tile's slots, and z with its bits unless those are null.
  void score(T* logits, uint16_t* bits, T* pair_scores) {
    if (call_.plan.as_panels) {
      return call_.loops.score_panel(call_.network, panel_, workspace_, logits, bits, pair_scores);
    }
    for_each_listing(logits, [&](int first_slot, int slots, bool with_logits, bool with_scores) {
      if (with_logits) prefetch(logits + first_slot, slots);
      if (with_scores) prefetch(pair_scores + first_slot, slots);
      call_.loops.score_items(call_.network, listing_.items(), workspace_,
                              with_logits ? item_logits_ : nullptr, bits,
                              with_scores ? item_scores_ : nullptr);
      spread(first_slot, slots, with_logits ? logits : nullptr,
             with_scores ? pair_scores : nullptr);
      if (with_logits && bits) bits += call_.bit_words(listing_.items().count);
    });
  }

  // Calls body(first_slot, slots, logits, scores) on each listing of the tile's groups of pairs.
  // One listing serves both z and s, unless dropout gives the copies of a repeat different s.
  template <typename Body>
  void for_each_listing(bool with_logits, Body body) {
    const bool once = with_logits && call_.plan.score_repeats_once,
               apart = once && call_.problem.seed;
    const double least = least_repeats(call_.problem);
    const int pairs = call_.problem.pairs, step = group_pairs(samples_);
    for (int begin = 0; begin < pairs; begin += step) {
      const int end = std::min(begin + step, pairs), slots = (end - begin) * samples_;
      once ? listing_.list_distinct(begin, end, least)
           : listing_.list(begin, end, call_.plan.as_panels);
      body(begin * samples_, slots, with_logits, !apart);
      if (!apart) continue;
      listing_.list(begin, end, false);
      body(begin * samples_, slots, false, true);
    }
  }

  // From the listing's items to its slots, which start at `first_slot`. Either array may be null.
  void spread(int first_slot, int slots, T* logits, T* pair_scores) const {
    item_logits_[kDead] = -std::numeric_limits<T>::infinity();
    item_scores_[kDead] = 0;
    const Items<T> items = listing_.items();
    const int32_t* item_of_slot = listing_.item_of_slot();
    with_arrays(logits, pair_scores, [&](auto... arrays) {
      if (item_of_slot) {
        for (int slot = 0; slot < slots; ++slot) {
          const int n = item_of_slot[slot];
          ((arrays.by_slot[first_slot + slot] = arrays.by_item[n]), ...);
        }
      } else if (items.count == slots) {
        (std::copy_n(arrays.by_item, slots, arrays.by_slot + first_slot), ...);
      } else {
        (call_.loops.fill(arrays.by_slot + first_slot, arrays.by_item[kDead], slots), ...);
        for (int n = 0; n < items.count; ++n) {
          const int slot = items.list[n].slot(samples_);
          ((arrays.by_slot[slot] = arrays.by_item[n]), ...);
        }
      }
    });
  }

  // Calls body on the arrays of z and of s, or on the one whose slots are not null. One pass over
  // both reads each item's place once.
  template <typename Body>
  void with_arrays(T* logits, T* pair_scores, Body body) const {
    struct Arrays {
      T *by_slot, *by_item;
    };
    const Arrays z{logits, item_logits_}, s{pair_scores, item_scores_};
    if (logits && pair_scores) return body(z, s);
    body(logits ? z : s);
  }

  const Call<T>& call_;
  Tile<T> tile_;
  int samples_ = 0;  // the row length of the arrays of slots
  Listing<T> listing_;
  Panel<T> panel_;
  Workspace<T> workspace_{};
  // z and s, or their gradients: of a listing's items, and of a tile's slots.
  T *item_logits_, *item_scores_, *slot_logits_, *slot_scores_;
  T* by_sample_;  // y or its gradient, with a panel's padding
};

}  // namespace iofm::cpu
