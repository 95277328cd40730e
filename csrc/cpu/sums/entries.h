// What the loops over a batch's entries have in common.
#pragma once

#include "cpu/simd.h"
#include "cpu/sums/work.h"

namespace iofm::cpu {
namespace {

template <typename T>
IOFM_ALWAYS_INLINE inline T value_of(const Entries<T>& entries, int entry) {
  return entries.values ? entries.values[entry] : T(1);
}

// The end of the entries that share a field with `entry`, in a sample whose entries end at `end`.
template <typename T>
IOFM_ALWAYS_INLINE inline int field_end(const Entries<T>& entries, int entry, int end) {
  int next = entry + 1;
  while (entries.multi_valued && next < end && entries.fields[next] == entries.fields[entry])
    ++next;
  return next;
}

template <typename T>
IOFM_ALWAYS_INLINE inline bool owns(const SumGradients<T>& gradients, int entry) {
  return uint32_t(gradients.targets[entry] - gradients.begin) <
         uint32_t(gradients.end - gradients.begin);
}

// One vector of a row: a whole one, or the `count` lanes in which the row ends.
template <typename T, bool kWhole>
struct Columns {
  int first, count;

  Vec<T> read(const T* row) const {
    return kWhole ? load(row + first) : load_first(row + first, count);
  }
  void write(T* row, Vec<T> vector) const {
    kWhole ? store(row + first, vector) : store_first(row + first, vector, count);
  }
};

template <typename T, typename Body>
IOFM_ALWAYS_INLINE inline void for_each_vector(int width, Body body) {
  int first = 0;
  for (; first + kLanes<T> <= width; first += kLanes<T>) body(Columns<T, true>{first, kLanes<T>});
  if (first < width) body(Columns<T, false>{first, width - first});
}

}  // namespace
}  // namespace iofm::cpu
