// The sums of LR, FM and FFM, straight from the tables: what sums.cpp and its vector loops share.
#pragma once

#include "cpu/work.h"

namespace iofm::cpu {

// What is summed beside the linear term. iofm_ext/ops/sums.py has the formulas.
enum class Pairs : int { kNone, kPooled, kSummed, kFieldAware };

// The present slots of a batch, sample by sample and field by field.
template <typename T>
struct Entries {
  const int32_t* starts;  // [B + 1]
  const int32_t* rows;    // of the tables; kEntriesAhead more may be read, and name row 0
  const int32_t* fields;
  const T* values;  // null for ones
  int field_count;
  bool multi_valued;  // whether a field of a sample may have several entries
};

// Table rows are fetched this many entries before their turn.
constexpr int kEntriesAhead = 48;

template <typename T>
struct Sums {
  Entries<T> entries;
  Pairs pairs;
  const T* linear;  // [N]
  const T* table;   // [N, width]
  int width;
  T* totals;  // of FM, for its backward: each sample's sum of embeddings, [B, width]; or null

  __attribute__((always_inline)) const T* row(int64_t entry) const {
    return table + int64_t(entries.rows[entry]) * width;
  }
};

// One thread adds up the gradients of the entries whose target lies in [begin, end).
template <typename T>
struct SumGradients {
  const T* scores;         // [B]
  const T* pooled;         // [B, width], with Pairs::kPooled
  const int32_t* targets;  // each entry's row in the next two; padded as Entries::rows is
  int32_t begin, end;
  T* linear;
  T* table;
};

template <typename T>
struct SumLoops {
  // Writes the results of the samples [first, last).
  void (*forward)(const Sums<T>&, int64_t first, int64_t last, T bias, T* scores, T* pooled,
                  T* scratch);
  void (*backward)(const Sums<T>&, int64_t batch, const SumGradients<T>&, T* scratch);
  // The numbers that one thread needs, all 0 at first.
  int64_t (*scratch_size)(const Sums<T>&);
};

template <Isa kIsa, typename T>
SumLoops<T> sum_loops();

}  // namespace iofm::cpu
