// What the loops over a batch's entries have in common.
#pragma once

#include "cpu/simd.h"
#include "cpu/sums/work.h"

namespace iofm::cpu {
namespace {

// With kPlain, all values are 1 and no field has two entries: the usual case, in half the
// instructions.
template <typename T, bool kPlain>
struct Reader : Entries<T> {
  T value(int entry) const { return !kPlain && this->values ? this->values[entry] : T(1); }

  // The end of the entries that share a field with `entry`, in a sample whose own end at `end`.
  int field_end(int entry, int end) const {
    int next = entry + 1;
    while (!kPlain && this->multi_valued && next < end &&
           this->fields[next] == this->fields[entry]) {
      ++next;
    }
    return next;
  }
};

template <typename T, typename Body>
IOFM_ALWAYS_INLINE inline void with_reader(const Entries<T>& entries, Body body) {
  entries.values || entries.multi_valued ? body(Reader<T, false>{entries})
                                         : body(Reader<T, true>{entries});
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
  void add(T* row, Vec<T> vector) const { write(row, read(row) + vector); }
};

template <typename T, typename Body>
IOFM_ALWAYS_INLINE inline void for_each_vector(int width, Body body) {
  int first = 0;
  for (; first + kLanes<T> <= width; first += kLanes<T>) body(Columns<T, true>{first, kLanes<T>});
  if (first < width) body(Columns<T, false>{first, width - first});
}

// A vector of the embedding of the field whose entries are [entry, end).
template <typename T, typename Read, typename Part>
IOFM_ALWAYS_INLINE inline Vec<T> embed_field(const Sums<T>& sums, const Read& entries, int entry,
                                             int end, Part part) {
  const auto term = [&](int64_t at) IOFM_ALWAYS_INLINE {
    __builtin_prefetch(sums.row(at + kEntriesAhead) + part.first);
    return entries.value(at) * part.read(sums.row(at));
  };
  Vec<T> embedding = term(entry);
  while (++entry < end) embedding += term(entry);
  return embedding;
}

}  // namespace
}  // namespace iofm::cpu
