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

template <typename T, int kVectors>
inline void fill_tables(const BitProduct<T> product, int first, int groups, int column, T* tables) {
  constexpr int kEntry = kEntryBytes / sizeof(T);
  for (int group = 0; group < groups; ++group, first += 4) {
    IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
      const T* source = product.source + column + v * kLanes<T>;
      Vec<T> rows[4];
      IOFM_UNROLL for (int i = 0; i < 4; ++i) {
        const int row = first + i;
        rows[i] = row < product.sources
                      ? product.scales[row] * load(source + row * product.source_stride)
                      : Vec<T>{};
      }
      const Vec<T> low[4] = {{}, rows[0], rows[1], rows[0] + rows[1]};
      const Vec<T> high[4] = {{}, rows[2], rows[3], rows[2] + rows[3]};
      IOFM_UNROLL for (int entry = 0; entry < 16; ++entry) {
        const int i = entry % 4, j = entry / 4;
        store(tables + (16 * group + entry) * kEntry + v * kLanes<T>, !j   ? low[i]
                                                                      : !i ? high[j]
                                                                           : low[i] + high[j]);
      }
    }
  }
}

template <typename T, int kVectors, int kGroups>
inline void add_entries(const uint32_t* picks, const char* tables, T* target, int targets,
                        int64_t stride, bool overwrite) {
  for (int row = 0; row < targets; ++row, target += stride) {
    const uint32_t picked = picks[row];
    Vec<T> sums[kVectors];
    IOFM_UNROLL for (int group = 0; group < kGroups; ++group) {
      // (picked >> 4 * group & 15) * kEntryBytes, in two instructions.
      const int turn = (4 * group - __builtin_ctz(kEntryBytes)) & 31;
      const uint64_t offset = (picked >> turn | picked << (-turn & 31)) & 15 * kEntryBytes;
      const char* entry = tables + group * 16 * kEntryBytes + offset;
      IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec<T> term = load_as<Vec<T>>(entry + v * kVectorBytes);
        sums[v] = group ? sums[v] + term : term;
      }
    }
    IOFM_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(target + v * kLanes<T>, overwrite ? sums[v] : sums[v] + load(target + v * kLanes<T>));
    }
  }
}

constexpr int kSliceVectors = smaller(4, kEntryBytes / kVectorBytes);

// target (+)= bits @ (scales * source), on kVectors vectors of each row from `column` on.
template <typename T, int kVectors>
void multiply_slice(const BitProduct<T>& product, int column, bool overwrite) {
  alignas(64) T tables[kChunkGroups * 16 * kEntryBytes / sizeof(T)];
  const int padded_targets = round_up(product.targets, kPack);
  for_each_chunk<kChunkGroups>(ceil_div(product.sources, 4), [&](auto groups, int group) {
    fill_tables<T, kVectors>(product, 4 * group, groups, column, tables);
    add_entries<T, kVectors, decltype(groups)::value>(
        product.picks + group / kChunkGroups * padded_targets,
        reinterpret_cast<const char*>(tables), product.target + column, product.targets,
        product.target_stride, overwrite && group == 0);
  });
}

}  // namespace
}  // namespace iofm::cpu
