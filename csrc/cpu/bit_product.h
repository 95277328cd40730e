// The product of a 0/1 matrix and a real one by the "four Russians" method: the 16 subset sums of
// each group of four source rows go into a table, and a target row adds one entry per group. That
// is one addition in place of four multiply-adds, and no less exact.
//
// The 0/1 matrix comes as picks, [chunks of 32 sources, targets in whole packs]: a word's bits say
// which of the chunk's sources its target adds.
#pragma once

#include "cpu/simd.h"
#include "cpu/work.h"

namespace iofm::cpu {
namespace {

constexpr int kChunkGroups = kChunkRows / 4;
// A chunk's tables then take 16 KiB, which leaves room in the first-level cache.
constexpr int kEntryBytes = 128;

// Sources are items and targets are hidden units. bits is [packs, padded_hidden].
inline void pick_by_unit(const uint16_t* bits, int packs, int padded_hidden, uint32_t* picks) {
  for (int pack = 0; pack < packs; pack += 2, picks += padded_hidden) {
    const uint16_t* low = bits + pack * padded_hidden;
    const uint16_t* high = pack + 1 < packs ? low + padded_hidden : low;  // then never looked at
    for (int unit = 0; unit < padded_hidden; ++unit) {
      picks[unit] = low[unit] | uint32_t(high[unit]) << kPack;
    }
  }
}

// Sources are hidden units and targets are items.
inline void pick_by_item(const uint16_t* bits, int packs, int hidden, int padded_hidden,
                         uint32_t* picks) {
  using Words = Vec<float, uint32_t>;
  constexpr int kVectors = kPack / kLanes<float>;
  for (int first = 0; first < hidden; first += kChunkRows) {
    const int units = smaller(kChunkRows, round_up(hidden - first, 4));
    for (int pack = 0; pack < packs; ++pack, picks += kPack) {
      const uint16_t* words = bits + pack * padded_hidden + first;
      Words picked[kVectors] = {};
      for (int group = units - 4; group >= 0; group -= 4) {
        IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
          Words nibbles{};
          IOFM_UNROLL for (int i = 0; i < 4; ++i) {
            nibbles = add_where<float>(words[group + i], v * kLanes<float>, nibbles,
                                       splat<Words>(1u << i));
          }
          picked[v] = picked[v] << 4 | nibbles;
        }
      }
      IOFM_UNROLL for (int v = 0; v < kVectors; ++v) store(picks + v * kLanes<float>, picked[v]);
    }
  }
}

template <typename T>
struct BitProduct {
  const uint32_t* picks;
  const T* source;  // [sources, source_stride]
  const T* scales;  // one for each source row
  int sources, source_stride;
  T* target;  // [targets, target_stride]
  int targets, target_stride;
};

// Vectors go through the tables as V. source(row, v) is vector v of a row of the chunk.
template <typename V, int kVectors, typename Source>
IOFM_ALWAYS_INLINE inline void fill_tables(int groups, V* tables, Source source) {
  constexpr int kEntry = kEntryBytes / sizeof(V);
  for (int group = 0; group < groups; ++group) {
    IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
      V rows[4];
      IOFM_UNROLL for (int i = 0; i < 4; ++i) rows[i] = source(4 * group + i, v);
      const V low[4] = {{}, rows[0], rows[1], rows[0] + rows[1]};
      const V high[4] = {{}, rows[2], rows[3], rows[2] + rows[3]};
      IOFM_UNROLL for (int entry = 0; entry < 16; ++entry) {
        const int i = entry % 4, j = entry / 4;
        tables[(16 * group + entry) * kEntry + v] = !j ? low[i] : !i ? high[j] : low[i] + high[j];
      }
    }
  }
}

// Calls finish(target row, v, sum) with the sum of each target's entries.
template <typename V, int kVectors, int kGroups, typename T, typename Finish>
IOFM_ALWAYS_INLINE inline void add_entries(const BitProduct<T>& product, int first_group,
                                           int column, const V* tables, Finish finish) {
  const int targets = product.targets;
  const uint32_t* picks = product.picks + first_group / kChunkGroups * round_up(targets, kPack);
  T* target = product.target + column;
  for (int row = 0; row < targets; ++row, target += product.target_stride) {
    const uint32_t picked = picks[row];
    V sums[kVectors];
    IOFM_UNROLL for (int group = 0; group < kGroups; ++group) {
      // (picked >> 4 * group & 15) * kEntryBytes, in two instructions.
      const int turn = (4 * group - __builtin_ctz(kEntryBytes)) & 31;
      const uint64_t offset = (picked >> turn | picked << (-turn & 31)) & 15 * kEntryBytes;
      const char* entry = reinterpret_cast<const char*>(tables) + group * 16 * kEntryBytes + offset;
      IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const V term = load_as<V>(entry + v * kVectorBytes);
        sums[v] = group ? sums[v] + term : term;
      }
    }
    IOFM_UNROLL for (int v = 0; v < kVectors; ++v) finish(target, v, sums[v]);
  }
}

constexpr int kSliceVectors = smaller(4, kEntryBytes / kVectorBytes);
constexpr int kTableVectors = kChunkGroups * 16 * kEntryBytes / kVectorBytes;

// target (+)= bits @ (scales * source), on kVectors vectors of each row from `column` on.
template <typename T, int kVectors>
void multiply_slice(const BitProduct<T> product, int column, bool overwrite) {
  alignas(64) Vec<T> tables[kTableVectors];
  for_each_chunk<kChunkGroups>(ceil_div(product.sources, 4), [&](auto groups, int group) {
    fill_tables<Vec<T>, kVectors>(groups, tables, [&](int row, int v) IOFM_ALWAYS_INLINE {
      const int at = 4 * group + row;
      const T* source = product.source + at * product.source_stride + column + v * kLanes<T>;
      return at < product.sources ? product.scales[at] * load(source) : Vec<T>{};
    });
    const bool fresh = overwrite && group == 0;
    add_entries<Vec<T>, kVectors, decltype(groups)::value>(
        product, group, column, tables, [&](T* target, int v, Vec<T> sum) IOFM_ALWAYS_INLINE {
          target += v * kLanes<T>;
          store(target, fresh ? sum : sum + load(target));
        });
  });
}

// The same for bfloat16 results, on twice as many vectors with as many look-ups: a lane holds two
// columns as 16-bit integers. A column's unit is about 2^-15 of the sum of its magnitudes in the
// chunk, so no sum overflows, and a term of the mean size is finer than bfloat16.
template <int kVectors>
void multiply_slice_coarsely(const BitProduct<float> product, int column, bool overwrite) {
  using Floats = Vec<float>;
  using Words = Vec<float, uint32_t>;
  constexpr int kStep = kLanes<float>;
  constexpr float kMostUnits = 32700, kRounder = 0x1.8p23f;  // which leaves an integer's low bits
  alignas(64) Words tables[kTableVectors];
  for_each_chunk<kChunkGroups>(ceil_div(product.sources, 4), [&](auto groups, int group) {
    Floats rows[kChunkRows][2 * kVectors], bounds[2 * kVectors] = {};
    const int first = 4 * group, count = smaller(4 * groups, product.sources - first);
    const float* source = product.source + first * product.source_stride + column;
    for (int row = 0; row < count; ++row, source += product.source_stride) {
      IOFM_UNROLL for (int v = 0; v < 2 * kVectors; ++v) {
        rows[row][v] = product.scales[first + row] * load(source + v * kStep);
        bounds[v] += Floats(Words(rows[row][v]) & 0x7fffffffu);
      }
    }
    if (count % 4) std::memset(rows[count], 0, (4 - count % 4) * sizeof rows[0]);
    Floats to_units[2 * kVectors], from_units[2 * kVectors];
    IOFM_UNROLL for (int v = 0; v < 2 * kVectors; ++v) {
      to_units[v] = kMostUnits / (bounds[v] + 1e-33f);
      from_units[v] = bounds[v] * (0x1p-16f / kMostUnits);  // which carries a NaN
    }
    fill_tables<Words, kVectors>(groups, tables, [&](int row, int v) IOFM_ALWAYS_INLINE {
      const Words low = Words(rows[row][2 * v] * to_units[2 * v] + kRounder);
      const Words high = Words(rows[row][2 * v + 1] * to_units[2 * v + 1] + kRounder);
      return (high << 16) + (low - Words(splat<Floats>(kRounder)));
    });
    const bool fresh = overwrite && group == 0;
    add_entries<Words, kVectors, decltype(groups)::value>(
        product, group, column, tables, [&](float* target, int v, Words sum) IOFM_ALWAYS_INLINE {
          IOFM_UNROLL for (int at = 2 * v; at < 2 * v + 2; ++at) {
            // The low half, left in, moves the high one by half a unit at most.
            const auto units = Vec<float, int32_t>(at % 2 ? sum : sum << 16);
            const Floats before = fresh ? Floats{} : load(target + at * kStep);
            store(target + at * kStep,
                  before + __builtin_convertvector(units, Floats) * from_units[at]);
          }
        });
  });
}

}  // namespace
}  // namespace iofm::cpu
