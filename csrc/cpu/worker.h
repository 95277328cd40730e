// One thread's way through its tiles: it lists items, calls the vector loops on them, and moves
// numbers between items and slots.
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
  int64_t bit_words(int items) const {
    return int64_t(ceil_div(items, kPack)) * network.padded_hidden;
  }
};

template <typename T>
class Worker {
 protected:
  Worker(const Call<T>& call, bool merge_rows, Arena& arena)
      : call_(call), tile_(call.problem, call.loops, call.plan.tile_samples, merge_rows, arena) {
    const int capacity = call.plan.tile_samples;
    slot_logits_ = arena.take<T>(call.tile_slots());
    slot_scores_ = arena.take<T>(call.tile_slots());
    by_sample_ = arena.take<T>(capacity);
    if (call.plan.as_panels) {
      workspace_.strips = arena.take<T>(call.problem.fields * capacity * call.network.stride);
    }
    const int slots = group_slots(call.problem, capacity);
    listing_ = {arena.take<Item>(slots + kPack), arena.take<int32_t>(slots)};
    // A pack of room in front holds the element of dead slots, and keeps the rest aligned.
    item_logits_ = arena.take<T>(slots + 2 * kPack) + kPack;
    item_scores_ = arena.take<T>(slots + 2 * kPack) + kPack;
  }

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
      call_.loops.score_items(call_.network, tile_.items(listing_), workspace_,
                              with_logits ? item_logits_ : nullptr, bits,
                              with_scores ? item_scores_ : nullptr);
      spread(first_slot, slots, with_logits ? logits : nullptr,
             with_scores ? pair_scores : nullptr);
      if (!with_logits) return;
      if (bits) bits += call_.bit_words(listing_.count);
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
      once ? tile_.list_distinct(begin, end, least, listing_)
           : tile_.list(begin, end, call_.plan.as_panels, listing_);
      body(begin * samples_, slots, with_logits, !apart);
      if (!apart) continue;
      tile_.list(begin, end, false, listing_);
      body(begin * samples_, slots, false, true);
    }
  }

  // From the listing's items to its slots, which start at `first_slot`. Either array may be null.
  void spread(int first_slot, int slots, T* logits, T* pair_scores) const {
    item_logits_[Listing::kDead] = -std::numeric_limits<T>::infinity();
    item_scores_[Listing::kDead] = 0;
    with_arrays(logits, pair_scores, [&](auto... arrays) {
      if (listing_.distinct) {
        for (int slot = 0; slot < slots; ++slot) {
          const int n = listing_.item_of_slot[slot];
          ((arrays.by_slot[first_slot + slot] = arrays.by_item[n]), ...);
        }
      } else if (listing_.count == slots) {
        (std::copy_n(arrays.by_item, slots, arrays.by_slot + first_slot), ...);
      } else {
        (call_.loops.fill(arrays.by_slot + first_slot, arrays.by_item[Listing::kDead], slots), ...);
        for (int n = 0; n < listing_.count; ++n) {
          const int slot = listing_.items[n].slot(samples_);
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
    logits&& pair_scores ? body(z, s) : body(logits ? z : s);
  }

  const Call<T>& call_;
  Tile<T> tile_;
  int samples_ = 0;  // the row length of the arrays of slots
  Listing listing_;
  Panel<T> panel_;
  Workspace<T> workspace_{};
  // z and s, or their gradients: of a listing's items, and of a tile's slots.
  T *item_logits_, *item_scores_, *slot_logits_, *slot_scores_;
  T* by_sample_;  // y or its gradient, with a panel's padding
};

template <typename T>
class ForwardWorker : Worker<T> {
  using Worker<T>::call_, Worker<T>::samples_, Worker<T>::workspace_;
  using Worker<T>::slot_logits_, Worker<T>::slot_scores_, Worker<T>::by_sample_;

 public:
  ForwardWorker(const Call<T>& call, const Outputs& outputs, Arena& arena)
      : Worker<T>(call, call.plan.score_repeats_once, arena), outputs_(outputs) {
    workspace_.by_item = arena.take<T>(kPack * call.network.stride);
    workspace_.by_column = arena.take<T>(call.network.width * kMaxPacksAtOnce * kPack);
  }

  void run(int64_t tile) {
    const int pairs = call_.problem.pairs;
    const int64_t first_sample = tile * call_.plan.tile_samples;
    const int samples = this->load(first_sample);
    T *attention = slot_logits_, *pair_scores = slot_scores_;
    uint16_t* bits = nullptr;
    if (outputs_.state) {
      const State<T> state(outputs_.state, call_.problem);
      attention = state.attention + first_sample * pairs;
      if (T* kept = state.kept_pair_scores(first_sample * pairs, pairs * samples_))
        pair_scores = kept;
      bits = state.bits + tile * call_.bit_words(call_.tile_slots());
    }
    this->score(attention, bits, pair_scores);
    call_.loops.attend(pairs, samples_, attention, pair_scores, by_sample_);
    std::copy_n(by_sample_, samples, static_cast<T*>(outputs_.scores) + first_sample);
    if (outputs_.attention) publish(attention, outputs_.attention, first_sample, samples);
    if (outputs_.pair_scores) publish(pair_scores, outputs_.pair_scores, first_sample, samples);
  }

 private:
  void publish(const T* by_slot, void* output, int64_t first_sample, int samples) const {
    const int pairs = call_.problem.pairs;
    T* target = static_cast<T*>(output) + first_sample * pairs;
    for (int sample = 0; sample < samples; ++sample) {
      for (int pair = 0; pair < pairs; ++pair) *target++ = by_slot[pair * samples_ + sample];
    }
  }

  const Outputs& outputs_;
};

template <typename T>
class BackwardWorker : Worker<T> {
  using Worker<T>::call_, Worker<T>::tile_, Worker<T>::listing_, Worker<T>::workspace_;
  using Worker<T>::item_logits_, Worker<T>::item_scores_, Worker<T>::samples_;
  using Worker<T>::slot_logits_, Worker<T>::slot_scores_, Worker<T>::by_sample_;

 public:
  BackwardWorker(const Call<T>& call, const State<T>& state, const T* grad_scores, Arena& arena)
      : Worker<T>(call, call.plan.merge_rows, arena), state_(state), grad_scores_(grad_scores) {
    const Network<T>& network = call.network;
    const int block = network.block_items, per_pair = call.problem.pairs * network.width;
    const int most_rows = call.plan.tile_samples * call.problem.fields;
    workspace_.grad_rows = grad_rows_ = arena.take<T*>(most_rows + 1) + 1;
    grad_rows_[kAbsent] = arena.take<T>(network.width);
    std::fill_n(grad_rows_[kAbsent], network.width, T(0));
    if (network.groups) {
      const int64_t entries = network.groups << network.group_units;
      workspace_.buckets = arena.take<T>(2 * entries * round_up(network.width, 64));
      workspace_.bucket_offsets = arena.take<uint32_t>(network.groups * kBucketBlockItems);
    } else {
      workspace_.by_item = arena.take<T>(block * network.stride);
      workspace_.unit_picks = arena.take<uint32_t>(block / kChunkRows * network.padded_hidden);
      workspace_.item_picks = arena.take<uint32_t>(ceil_div(network.hidden, kChunkRows) * block);
    }
    workspace_.gated_ones = arena.take<double>(network.padded_hidden);
    sum_count_ = 2 * per_pair + network.hidden * network.stride;
    workspace_.grad_input_aware = arena.take<T>(sum_count_);
    workspace_.grad_output_aware = workspace_.grad_input_aware + per_pair;
    workspace_.gated_inputs = workspace_.grad_output_aware + per_pair;
    earlier_sums_ = arena.take<T>(sum_count_);
    if (network.width != network.embed) {
      padded_grad_rows_ = arena.take<T>(most_rows * network.width);
    }
  }

  // Writes the gradients of the tiles' rows one after another and, in the table form, which table
  // row each belongs to. Returns their number.
  int64_t run(int64_t first_tile, int64_t end_tile, T* grad_rows, int64_t* table_rows) {
    const Network<T>& network = call_.network;
    T* sums = workspace_.grad_input_aware;
    std::fill_n(sums, sum_count_, T(0));
    std::fill_n(workspace_.gated_ones, network.padded_hidden, 0.0);
    if (network.groups) call_.loops.start_buckets(network, workspace_);
    // Setting sums aside now and then keeps each chain of additions short, and so accurate.
    const int64_t chain_slots = 4096 + 16 * int64_t(sum_count_ / network.width);
    const int64_t chain_tiles = ceil_div(chain_slots, call_.tile_slots());
    int64_t rows = 0;
    for (int64_t tile = first_tile, chains = 0; tile < end_tile; ++tile) {
      differentiate(tile, grad_rows + rows * network.embed,
                    table_rows ? table_rows + rows : nullptr);
      rows += tile_.row_count();
      if (tile + 1 == end_tile) {
        empty_buckets();
        if (chains) call_.loops.add(sums, earlier_sums_, sum_count_);
      } else if ((tile + 1 - first_tile) % chain_tiles == 0) {
        if (!chains++) std::fill_n(earlier_sums_, sum_count_, T(0));
        call_.loops.add(earlier_sums_, sums, sum_count_);
        std::fill_n(sums, sum_count_, T(0));
      }
    }
    return rows;
  }

  const Workspace<T>& sums() const { return workspace_; }

 private:
  void differentiate(int64_t tile, T* grad_rows, int64_t* table_rows) {
    const int pairs = call_.problem.pairs;
    const int64_t first_sample = tile * call_.plan.tile_samples;
    const int samples = this->load(first_sample);
    const T* attention = state_.attention + first_sample * pairs;
    const T* pair_scores = state_.kept_pair_scores(first_sample * pairs, pairs * samples_);
    if (!pair_scores) {
      this->score(nullptr, nullptr, slot_scores_);
      pair_scores = slot_scores_;
    }
    std::fill(std::copy_n(grad_scores_ + first_sample, samples, by_sample_), by_sample_ + samples_,
              T(0));
    call_.loops.differentiate_attention(call_.network, pairs, samples_, attention, pair_scores,
                                        by_sample_, slot_logits_, slot_scores_);
    T* sums = padded_grad_rows_ ? padded_grad_rows_ : grad_rows;
    const int rows = tile_.row_count(), width = call_.network.width;
    std::fill_n(sums, rows * width, T(0));
    for (int row = 0; row < rows; ++row) grad_rows_[row] = sums + row * width;
    const uint16_t* bits = state_.bits + tile * call_.bit_words(call_.tile_slots());
    this->for_each_listing(true, [&](int first_slot, int slots, bool logits, bool scores) {
      prefetch(attention + pairs * samples_ + first_slot, slots);
      if (pair_scores != slot_scores_) prefetch(pair_scores + pairs * samples_ + first_slot, slots);
      const bool in_place = !listing_.distinct && listing_.count == slots && slots % kPack == 0;
      if (!in_place) collect(first_slot, slots, logits, scores);
      const T* grad_pair_scores = !scores    ? nullptr
                                  : in_place ? slot_scores_ + first_slot
                                             : item_scores_;
      if (!logits) {
        return call_.loops.differentiate_items(call_.network, tile_.items(listing_), workspace_,
                                               nullptr, nullptr, grad_pair_scores);
      }
      differentiate_blocks(in_place ? slot_logits_ + first_slot : item_logits_, bits,
                           grad_pair_scores);
      bits += call_.bit_words(listing_.count);
    });
    finish_rows(grad_rows, table_rows);
  }

  void differentiate_blocks(const T* grad_logits, const uint16_t* bits, const T* grad_pair_scores) {
    const Network<T>& network = call_.network;
    const int count = listing_.count, blocks = std::max(ceil_div(count, network.block_items), 1);
    const int size = round_up(ceil_div(count, blocks), kChunkRows);
    for (int start = 0; start < count; start += size) {
      Items<T> block = tile_.items(listing_);
      block.list += start;
      block.count = std::min(size, count - start);
      call_.loops.differentiate_items(network, block, workspace_, grad_logits + start,
                                      bits + call_.bit_words(start),
                                      grad_pair_scores ? grad_pair_scores + start : nullptr);
      // All items may fall into one bucket, and a long chain of additions is inaccurate.
      if ((bucket_items_ += block.count) >= 16 << network.group_units) empty_buckets();
    }
  }

  void empty_buckets() {
    if (call_.network.groups && bucket_items_) call_.loops.empty_buckets(call_.network, workspace_);
    bucket_items_ = 0;
  }

  // The way back from `spread`: sums the gradients of the listing's slots by item.
  void collect(int first_slot, int slots, bool logits, bool scores) const {
    const int count = listing_.count;
    this->with_arrays(
        logits ? slot_logits_ : nullptr, scores ? slot_scores_ : nullptr, [&](auto... arrays) {
          const int cleared = listing_.distinct ? Listing::kDead : count;
          (std::fill(arrays.by_item + cleared, arrays.by_item + round_up(count, kPack), T(0)), ...);
          if (listing_.distinct) {
            for (int slot = 0; slot < slots; ++slot) {
              const int n = listing_.item_of_slot[slot];
              ((arrays.by_item[n] += arrays.by_slot[first_slot + slot]), ...);
            }
            return;
          }
          for (int n = 0; n < count; ++n) {
            const int slot = listing_.items[n].slot(samples_);
            ((arrays.by_item[n] = arrays.by_slot[slot]), ...);
          }
        });
  }

  void finish_rows(T* grad_rows, int64_t* table_rows) const {
    const Problem& problem = call_.problem;
    const int embed = problem.embed;
    for (int row = 0; table_rows && row < tile_.row_count(); ++row) {
      table_rows[row] = std::min(tile_.table_rows()[row], problem.table_rows - 1);
    }
    if (!padded_grad_rows_ && !problem.values) return;
    call_.loops.scale_rows(grad_rows_, tile_.values(), tile_.row_count(), embed, grad_rows, embed);
  }

  const State<T> state_;
  const T* grad_scores_;
  int sum_count_;         // of dI, dO and G, which lie one after another
  int bucket_items_ = 0;  // since they were last emptied
  T** grad_rows_;
  T *earlier_sums_, *padded_grad_rows_ = nullptr;
};

}  // namespace iofm::cpu
