// FM's pooled vector: the sum of e_i * e_j over all pairs of fields.
#pragma once

#include "cpu/sums/entries.h"

namespace iofm::cpu {
namespace {

// A vector of the embedding of the field whose entries are [entry, end).
template <typename T, typename Part>
IOFM_ALWAYS_INLINE inline Vec<T> embed_field(const Sums<T>& sums, int entry, int end, Part part) {
  const Entries<T>& entries = sums.entries;
  const auto term = [&](int at) IOFM_ALWAYS_INLINE {
    __builtin_prefetch(sums.table + int64_t(entries.rows[at + kEntriesAhead]) * sums.width +
                       part.first);
    return value_of(entries, at) * part.read(sums.table + int64_t(entries.rows[at]) * sums.width);
  };
  Vec<T> embedding = term(entry);
  while (++entry < end) embedding += term(entry);
  return embedding;
}

// Each field meets the sum of those before it, so nothing cancels.
template <typename T>
void pool(const Sums<T> sums, int64_t first, int64_t last, T* pooled) {
  for (int64_t sample = first; sample < last; ++sample) {
    const int start = sums.entries.starts[sample], end = sums.entries.starts[sample + 1];
    for_each_vector<T>(sums.width, [&](auto part) IOFM_ALWAYS_INLINE {
      Vec<T> total{}, products{};
      for (int entry = start, next; entry < end; entry = next) {
        next = field_end(sums.entries, entry, end);
        const Vec<T> embedding = embed_field(sums, entry, next, part);
        products += total * embedding;
        total += embedding;
      }
      part.write(pooled + sample * sums.width, products);
      if (sums.totals) part.write(sums.totals + sample * sums.width, total);
    });
  }
}

template <typename T>
void differentiate_pool(const Sums<T> sums, int64_t batch, const SumGradients<T> gradients) {
  const int64_t width = sums.width;
  for (int64_t sample = 0; sample < batch; ++sample) {
    const int start = sums.entries.starts[sample], end = sums.entries.starts[sample + 1];
    for_each_vector<T>(sums.width, [&](auto part) IOFM_ALWAYS_INLINE {
      const Vec<T> upstream = part.read(gradients.pooled + sample * width);
      const Vec<T> total = part.read(sums.totals + sample * width);
      for (int entry = start, next; entry < end; entry = next) {
        next = field_end(sums.entries, entry, end);
        if (next == entry + 1 && !owns(gradients, entry)) continue;
        const Vec<T> gradient = upstream * (total - embed_field(sums, entry, next, part));
        for (int at = entry; at < next; ++at) {
          if (!owns(gradients, at)) continue;
          T* row = gradients.table + gradients.targets[at] * width;
          part.write(row, part.read(row) + value_of(sums.entries, at) * gradient);
        }
      }
    });
  }
}

}  // namespace
}  // namespace iofm::cpu
