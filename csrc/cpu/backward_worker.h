// One thread's part in a backward call, and its own sums of the parameters' gradients.
#pragma once

#include "cpu/worker.h"

namespace iofm::cpu {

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
      workspace_.buckets = arena.take<T>(2 * entries * round_up(network.width, kWidestSlice));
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
    if (call.row_bytes() != network.width * int64_t(sizeof(T))) {
      padded_grad_rows_ = arena.take<T>(most_rows * network.width);
    }
  }

  // Writes the gradients of the tiles' rows one after another and, in the table form, which table
  // row each belongs to. Returns their number.
  int64_t run(int64_t first_tile, int64_t end_tile, char* grad_rows, int64_t* table_rows) {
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
      differentiate(tile, grad_rows + rows * call_.row_bytes(),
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
  void differentiate(int64_t tile, void* grad_rows, int64_t* table_rows) {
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
    T* sums = padded_grad_rows_ ? padded_grad_rows_ : static_cast<T*>(grad_rows);
    const int rows = tile_.row_count(), width = call_.network.width;
    std::fill_n(sums, rows * width, T(0));
    for (int row = 0; row < rows; ++row) grad_rows_[row] = sums + row * width;
    const uint16_t* bits = state_.bits + tile * call_.bit_words(call_.tile_slots());
    this->for_each_listing(true, [&](int first_slot, int slots, bool logits, bool scores) {
      // The next tile's state arrives meanwhile.
      prefetch(attention + pairs * samples_ + first_slot, slots);
      if (pair_scores != slot_scores_) prefetch(pair_scores + pairs * samples_ + first_slot, slots);
      const bool in_place =
          !listing_.item_of_slot() && listing_.items().count == slots && slots % kPack == 0;
      if (!in_place) collect(first_slot, slots, logits, scores);
      const T* grad_pair_scores = !scores    ? nullptr
                                  : in_place ? slot_scores_ + first_slot
                                             : item_scores_;
      if (!logits) {
        return call_.loops.differentiate_items(call_.network, listing_.items(), workspace_, nullptr,
                                               nullptr, grad_pair_scores);
      }
      differentiate_blocks(in_place ? slot_logits_ + first_slot : item_logits_, bits,
                           grad_pair_scores);
      bits += call_.bit_words(listing_.items().count);
    });
    finish_rows(grad_rows, table_rows);
  }

  void differentiate_blocks(const T* grad_logits, const uint16_t* bits, const T* grad_pair_scores) {
    const Network<T>& network = call_.network;
    const int count = listing_.items().count,
              blocks = std::max(ceil_div(count, network.block_items), 1);
    const int size = round_up(ceil_div(count, blocks), kChunkRows);
    for (int start = 0; start < count; start += size) {
      Items<T> block = listing_.items();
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
    const Items<T> items = listing_.items();
    const int32_t* item_of_slot = listing_.item_of_slot();
    const int count = items.count;
    this->with_arrays(
        logits ? slot_logits_ : nullptr, scores ? slot_scores_ : nullptr, [&](auto... arrays) {
          const int cleared = item_of_slot ? kDead : count;
          (std::fill(arrays.by_item + cleared, arrays.by_item + round_up(count, kPack), T(0)), ...);
          if (item_of_slot) {
            for (int slot = 0; slot < slots; ++slot) {
              const int n = item_of_slot[slot];
              ((arrays.by_item[n] += arrays.by_slot[first_slot + slot]), ...);
            }
            return;
          }
          for (int n = 0; n < count; ++n) {
            const int slot = items.list[n].slot(samples_);
            ((arrays.by_item[n] = arrays.by_slot[slot]), ...);
          }
        });
  }

  void finish_rows(void* grad_rows, int64_t* table_rows) const {
    const Problem& problem = call_.problem;
    const int embed = problem.embed;
    for (int row = 0; table_rows && row < tile_.row_count(); ++row) {
      table_rows[row] = std::min(tile_.table_rows()[row], problem.table_rows - 1);
    }
    if (problem.dtype == DType::kBFloat16) {
      call_.loops.narrow_rows(padded_grad_rows_, tile_.row_count(), call_.network.width,
                              static_cast<BFloat16*>(grad_rows), embed);
    } else if (padded_grad_rows_ || problem.values) {
      call_.loops.scale_rows(grad_rows_, tile_.values(), tile_.row_count(), embed,
                             static_cast<T*>(grad_rows), embed);
    }
  }

  const State<T> state_;
  const T* grad_scores_;
  int sum_count_;         // of dI, dO and G, which lie one after another
  int bucket_items_ = 0;  // since they were last emptied
  T** grad_rows_;
  T *earlier_sums_, *padded_grad_rows_ = nullptr;
};

}  // namespace iofm::cpu
