// z and s of a list of items. X is formed along k, and then transposed for the attention network.
#pragma once

#include "cpu/attention.h"
#include "cpu/keep.h"

namespace iofm::cpu {
namespace {

// For one vector's worth of items from `start` on: X into `columns`, and s. kWidth is the
// network's width, or 0 for any.
template <typename T, int kWidth, bool kLogits, bool kScores, bool kDropout>
inline void form_products(const Network<T>& network, const Items<T>& items, const Keeper<T>& keeper,
                          int start, T* by_item, T* columns, T* pair_scores) {
  constexpr int kStep = kLanes<T>;
  const int64_t width = kWidth ? kWidth : network.width, stride = kWidth ? kWidth : network.stride;
  Vec<T> square[kStep];
  const auto form_item = [&](int lane) IOFM_ALWAYS_INLINE {
    // Lanes past the end repeat the last item; nothing reads their results.
    const Item& item = items.list[smaller(start + lane, items.count - 1)];
    const T *first = items.rows[item.first], *second = items.rows[item.second];
    const T* input_aware = network.input_aware + item.pair * width;
    const T* output_aware = network.output_aware + item.pair * width;
    const uint32_t key = kDropout ? keeper.key(item) : 0;
    Vec<T> sum{};
    int column = 0;
    do {
      Vec<T> product = load(first + column) * load(second + column);
      if (kLogits) {
        store(by_item + lane * stride + column,
              as_network_input(product) * load(input_aware + column));
      }
      if (kDropout) product = keeper.keep(key, column, product);
      if (kScores) sum += product * load(output_aware + column);
    } while ((column += kStep) < width);
    square[lane] = sum;
  };
  if constexpr (kWidth > 0) {
    IOFM_UNROLL for (int lane = 0; lane < kStep; ++lane) form_item(lane);
  } else {
    for (int lane = 0; lane < kStep; ++lane) form_item(lane);
  }
  if (kScores) {
    transpose<T, true>(square);
    store(pair_scores + start, square[0] * network.keep_scale);
  }
  if (!kLogits) return;
  for (int column = 0; column < width; column += kStep) {
    Vec<T> block[kStep];
    IOFM_UNROLL for (int i = 0; i < kStep; ++i) block[i] = load(by_item + i * stride + column);
    transpose<T>(block);
    IOFM_UNROLL for (int i = 0; i < kStep; i += 2) {
      store_columns(columns, ForwardTiling<T>::kItems, column + i, block[i], block[i + 1]);
    }
  }
}

template <typename T, bool kLogits, bool kScores, bool kDropout>
void form_block(const Network<T> network, const Items<T> items, const Workspace<T>& workspace,
                int start, int count, T* pair_scores) {
  const Keeper<T> keeper(network, items);
  for (int offset = 0; offset < count; offset += kLanes<T>) {
    T* columns = kLogits ? workspace.by_column + offset : nullptr;
    if (network.width == kPack) {  // the commonest, and the one where loop overhead shows most
      alignas(64) T by_item[kLanes<T> * kPack];
      form_products<T, kPack, kLogits, kScores, kDropout>(network, items, keeper, start + offset,
                                                          by_item, columns, pair_scores);
    } else {
      form_products<T, 0, kLogits, kScores, kDropout>(network, items, keeper, start + offset,
                                                      workspace.by_item, columns, pair_scores);
    }
  }
}

template <typename T>
void score_items(const Network<T>& network, const Items<T>& items, const Workspace<T>& workspace,
                 T* logits, uint16_t* bits, T* pair_scores) {
  if (!logits) {
    const auto form =
        items.sample_keys ? form_block<T, false, true, true> : form_block<T, false, true, false>;
    return form(network, items, workspace, 0, items.count, pair_scores);
  }
  const auto form = !pair_scores        ? form_block<T, true, false, false>
                    : items.sample_keys ? form_block<T, true, true, true>
                                        : form_block<T, true, true, false>;
  const auto form_range = [&](int start, int count) {
    form(network, items, workspace, start, count, pair_scores);
  };
  apply_network(network, ceil_div(items.count, kPack), form_range, workspace.by_column, logits,
                bits);
}

}  // namespace
}  // namespace iofm::cpu
