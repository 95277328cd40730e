// The gradients of a list of items. With M the ReLU's bits and g the gradient of the logit:
//
//   dX = g M @ (h W)      G += M^T @ (g X)      c += M^T @ g
//
// from which the driver gets dW, db and dh. Nothing of the attention network is recomputed, and
// both matrix products have a 0/1 operand. Lanes run along k.
#pragma once

#include "cpu/bit_product.h"
#include "cpu/buckets.h"
#include "cpu/keep.h"

namespace iofm::cpu {
namespace {

// Calls body(vectors, column, start) for each slice of the rows and each run of items with one
// pair, so that the slice of I and O and of their gradients stays in registers. The body returns
// where its run ends.
template <typename T, typename Body>
IOFM_ALWAYS_INLINE inline void for_each_run(const Items<T>& items, int width, Body body) {
  for_each_chunk<kSliceOfRow>(width / kLanes<T>, [&](auto vectors, int vector) {
    for (int start = 0; start < items.count;) start = body(vectors, vector * kLanes<T>, start);
  });
}

template <typename T>
void form_inputs(const Network<T> network, const Items<T> items, T* inputs) {
  for_each_run(items, network.width, [&](auto vectors, int column, int start) {
    const int pair = items.list[start].pair;
    const T* input_aware = network.input_aware + pair * network.width;
    int n = start;
    for (; n < items.count && items.list[n].pair == pair; ++n) {
      const T *first = items.rows[items.list[n].first], *second = items.rows[items.list[n].second];
      IOFM_UNROLL for (int v = 0; v < decltype(vectors)::value; ++v) {
        const int at = column + v * kLanes<T>;
        store(inputs + n * network.stride + at,
              load(first + at) * load(second + at) * load(input_aware + at));
      }
    }
    return n;
  });
}

// c += M^T @ g. The last pack of g is padded with zeros.
template <typename T>
void add_gated_ones(const Network<T>& network, int packs, const T* grad_logits,
                    const uint16_t* bits, double* gated_ones) {
  const int padded_hidden = network.padded_hidden;
  for (int unit = 0; unit < network.hidden; unit += kLanes<T>) {
    Vec<T> sums[kLanes<T>] = {};
    int pack = 0;
    do {
      IOFM_UNROLL for (int lane = 0; lane < kPack; lane += kLanes<T>) {
        const Vec<T> grads = load(grad_logits + pack * kPack + lane);
        IOFM_UNROLL for (int u = 0; u < kLanes<T>; ++u) {
          sums[u] = add_where<T>(bits[pack * padded_hidden + unit + u], lane, sums[u], grads);
        }
      }
    } while (++pack < packs);
    transpose<T, true>(sums);
    for (int u = 0; u < kLanes<T>; ++u) gated_ones[unit + u] += sums[0][u];
  }
}

// Adds to G, and leaves M @ (h W) in by_item.
template <typename T>
void differentiate_network(const Network<T>& network, const Items<T>& items,
                           const Workspace<T>& workspace, const T* grad_logits,
                           const uint16_t* bits) {
  const int packs = ceil_div(items.count, kPack), hidden = network.hidden, stride = network.stride;
  form_inputs(network, items, workspace.by_item);
  pick_by_unit(bits, packs, network.padded_hidden, workspace.unit_picks);
  pick_by_item(bits, packs, hidden, network.padded_hidden, workspace.item_picks);
  const BitProduct<T> to_units{workspace.unit_picks,
                               workspace.by_item,
                               grad_logits,
                               items.count,
                               stride,
                               workspace.gated_inputs,
                               hidden,
                               stride};
  const BitProduct<T> to_items{workspace.item_picks, network.weight,    network.projection, hidden,
                               network.width,        workspace.by_item, items.count,        stride};
  int column = 0;
  if constexpr (std::is_same_v<T, float>) {
    const int coarse_width = network.coarse_tables ? network.width : 0;
    for (; column + kCoarseColumns <= coarse_width; column += kCoarseColumns) {
      multiply_slice_coarsely<kCoarseColumns / 2 / kLanes<T>>(to_units, column, false);
      multiply_slice_coarsely<kCoarseColumns / 2 / kLanes<T>>(to_items, column, true);
    }
  }
  for_each_chunk<kSliceVectors>(
      (network.width - column) / kLanes<T>, [&](auto vectors, int vector) {
        multiply_slice<T, decltype(vectors)::value>(to_units, column + vector * kLanes<T>, false);
        multiply_slice<T, decltype(vectors)::value>(to_items, column + vector * kLanes<T>, true);
      });
}

// Where M @ (h W) comes from.
enum class Through { kNothing, kByItem, kBuckets };

// From the gradients of z and of s to those of I, O and the two rows.
template <typename T, Through kThrough, bool kScores, bool kDropout>
void differentiate_products(const Network<T> network, const Items<T> items,
                            const Workspace<T> workspace, const T* grad_logits,
                            const T* grad_pair_scores) {
  constexpr bool kLogits = kThrough != Through::kNothing, kBuckets = kThrough == Through::kBuckets;
  const Keeper<T> keeper(network, items);
  const int width = network.width;
  for_each_run(items, width, [&](auto vectors, int64_t column, int start) {
    constexpr int kVectors = decltype(vectors)::value;
    const int pair = items.list[start].pair, shared = pair * width + column;
    T* const entries = kBuckets ? Buckets<T>(network, workspace).slice(column) : nullptr;
    const int64_t offset_count = network.groups * kBucketBlockItems;
    Vec<T> input_aware[kVectors], output_aware[kVectors];
    Vec<T> grad_input_aware[kVectors] = {}, grad_output_aware[kVectors] = {};
    IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
      input_aware[v] = load(network.input_aware + shared + v * kLanes<T>);
      output_aware[v] = load(network.output_aware + shared + v * kLanes<T>);
    }
    int64_t n = start;
    for (; n < items.count && items.list[n].pair == pair; ++n) {
      const Item item = items.list[n];
      T* const grad_first = workspace.grad_rows[item.first] + column;
      T* const grad_second = workspace.grad_rows[item.second] + column;
      Vec<T> left[kVectors], right[kVectors];
      IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
        left[v] = load(items.rows[item.first] + column + v * kLanes<T>);
        right[v] = load(items.rows[item.second] + column + v * kLanes<T>);
      }
      const T grad_logit = kLogits ? grad_logits[n] : 0;
      const T grad_pair_score = kScores ? grad_pair_scores[n] : 0;
      Vec<T> passed[kVectors];  // M @ (h W)
      if constexpr (kBuckets) {
        Vec<T> gated[kVectors];
        IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
          gated[v] = (left[v] * right[v]) * (grad_logit * input_aware[v]);
        }
        const auto visit = [&](int64_t at, bool is_first) IOFM_ALWAYS_INLINE {
          T* entry = entries + workspace.bucket_offsets[at];
          IOFM_UNROLL for (int v = 0; v < kVectors; ++v, entry += 2 * kLanes<T>) {
            passed[v] = is_first ? load(entry) : passed[v] + load(entry);
            add_to(entry + kLanes<T>, gated[v]);
          }
        };
        visit(n, true);
        for (int64_t at = n + kBucketBlockItems; at < offset_count; at += kBucketBlockItems) {
          visit(at, false);
        }
      }
      const uint32_t key = kDropout ? keeper.key(item) : 0;
      IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = v * kLanes<T>;
        const Vec<T> product = left[v] * right[v];
        Vec<T> grad_product{};
        if (kLogits) {
          if (!kBuckets) passed[v] = load(workspace.by_item + n * network.stride + column + at);
          const Vec<T> grad_input = grad_logit * passed[v];
          grad_input_aware[v] += grad_input * product;
          grad_product = grad_input * input_aware[v];
        }
        if (kScores) {
          Vec<T> grad_output = splat<Vec<T>>(grad_pair_score);
          if (kDropout) grad_output = keeper.keep(key, column + at, grad_output);
          grad_output_aware[v] += grad_output * product;
          grad_product += grad_output * output_aware[v];
        }
        add_to(grad_first + at, grad_product * right[v]);
        add_to(grad_second + at, grad_product * left[v]);
      }
    }
    IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int at = shared + v * kLanes<T>;
      if (kLogits) add_to(workspace.grad_input_aware + at, grad_input_aware[v]);
      if (kScores) add_to(workspace.grad_output_aware + at, grad_output_aware[v]);
    }
    return int(n);
  });
}

template <typename T, Through kThrough>
auto choose_products(bool scores, bool dropout) {
  return !scores   ? differentiate_products<T, kThrough, false, false>
         : dropout ? differentiate_products<T, kThrough, true, true>
                   : differentiate_products<T, kThrough, true, false>;
}

template <typename T>
void differentiate_items(const Network<T>& network, const Items<T>& items,
                         const Workspace<T>& workspace, const T* grad_logits, const uint16_t* bits,
                         const T* grad_pair_scores) {
  if (!grad_logits) {  // s is differentiated alone only for the sake of dropout
    return differentiate_products<T, Through::kNothing, true, true>(network, items, workspace,
                                                                    nullptr, grad_pair_scores);
  }
  const int packs = ceil_div(items.count, kPack);
  add_gated_ones(network, packs, grad_logits, bits, workspace.gated_ones);
  const bool scores = grad_pair_scores, dropout = items.sample_keys;
  if (network.groups) {
    Buckets<T>(network, workspace).locate(bits, packs, workspace.bucket_offsets);
  } else {
    differentiate_network(network, items, workspace, grad_logits, bits);
  }
  const auto finish = network.groups ? choose_products<T, Through::kBuckets>(scores, dropout)
                                     : choose_products<T, Through::kByItem>(scores, dropout);
  finish(network, items, workspace, grad_logits, grad_pair_scores);
}

}  // namespace
}  // namespace iofm::cpu
