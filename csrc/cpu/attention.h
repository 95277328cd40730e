// The attention network, forward.
//
// The lanes are items or samples. W is then read as it lies, one element at a time: it needs no
// packing, neither k nor t is padded, and a comparison yields a pack's ReLU bits.
#pragma once

#include "cpu/bfloat16.h"

namespace iofm::cpu {
namespace {

template <typename T>
struct ForwardTiling {
  static constexpr int kPackVectors = kPack / kLanes<T>;
  static constexpr int kPacks = kPackVectors == 1 ? kMaxPacksAtOnce : 1;
  static constexpr int kItems = kPacks * kPack;
  // Three quarters of the registers hold sums.
  static constexpr int kUnits = smaller(8, kRegisters * 3 / 4 / (kPacks * kPackVectors));
};

// Adds h . relu(W X + b) over kUnits hidden units from `unit` on to the logits of kPacks packs.
template <typename T, int kPacks, int kUnits>
inline void apply_units(const Network<T>& network, const T* columns, int unit, Vec<T>* logits,
                        uint16_t* bits) {
  constexpr int kPackVectors = ForwardTiling<T>::kPackVectors, kVectors = kPacks * kPackVectors;
  constexpr int kColumnsInLane = kBFloat16Products ? 2 : 1;
  const int64_t width = network.width / kColumnsInLane,
                embed = ceil_div(network.embed, kColumnsInLane);
  const T* weight =
      (kBFloat16Products ? reinterpret_cast<const T*>(network.narrow_weight) : network.weight) +
      unit * width;
  Vec<T> sums[kUnits][kVectors] = {};
  int64_t column = 0;
  do {
    Vec<T> inputs[kVectors];
    IOFM_UNROLL for (int v = 0; v < kVectors; ++v) inputs[v] = load(columns + v * kLanes<T>);
    IOFM_UNROLL for (int u = 0; u < kUnits; ++u) {
      const T factor = weight[u * width + column];
      IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[u][v] = multiply_add(sums[u][v], factor, inputs[v]);
      }
    }
    columns += ForwardTiling<T>::kItems;
  } while (++column < embed);

  uint16_t unread[kUnits];
  const int64_t stride = bits ? network.padded_hidden : 0;
  uint16_t* words = bits ? bits + unit : unread;
  Vec<T> parts[kVectors] = {};
  IOFM_UNROLL for (int u = 0; u < kUnits; ++u) {
    const T bias = network.bias[unit + u], projection = network.projection[unit + u];
    IOFM_UNROLL for (int pack = 0; pack < kPacks; ++pack) {
      unsigned word = 0, on;
      IOFM_UNROLL for (int v = 0; v < kPackVectors; ++v) {
        const int at = pack * kPackVectors + v;
        parts[at] += projection * relu<T>(sums[u][at], bias, on);
        word |= on << v * kLanes<T>;
      }
      words[pack * stride + u] = word;
    }
  }
  IOFM_UNROLL for (int v = 0; v < kVectors; ++v) logits[v] += parts[v];
}

// z of whole packs, with their bits unless `bits` is null. form(start, count) must put X of that
// range into `columns` with `store_columns`, as [k, ForwardTiling::kItems].
template <typename T, typename Form>
IOFM_ALWAYS_INLINE inline void apply_network(const Network<T>& network, int packs, Form& form,
                                             const T* columns, T* logits, uint16_t* bits) {
  using Tiling = ForwardTiling<T>;
  if (bits && network.hidden < network.padded_hidden) {
    std::memset(bits, 0, sizeof(uint16_t) * packs * network.padded_hidden);
  }
  for_each_chunk<Tiling::kPacks>(packs, [&](auto pack_count, int pack) {
    constexpr int kPacks = decltype(pack_count)::value, kVectors = kPacks * Tiling::kPackVectors;
    form(pack * kPack, kPacks * kPack);
    uint16_t* pack_bits = bits ? bits + int64_t(pack) * network.padded_hidden : nullptr;
    Vec<T> sums[kVectors] = {};
    for_each_chunk<Tiling::kUnits>(network.hidden, [&](auto unit_count, int unit) {
      apply_units<T, kPacks, decltype(unit_count)::value>(network, columns, unit, sums, pack_bits);
    });
    for (int v = 0; v < kVectors; ++v) {
      store(logits + pack * kPack + v * kLanes<T>, sums[v] * network.inverse_temperature);
    }
  });
}

}  // namespace
}  // namespace iofm::cpu
