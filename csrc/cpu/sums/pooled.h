// FM's pooled vector, the sum of e_i * e_j over all pairs of fields, or the sum of its elements.
#pragma once

#include "cpu/sums/entries.h"

namespace iofm::cpu {
namespace {

// Each field meets the sum of those before it, so nothing cancels.
template <typename T, typename Read>
void pool(const Sums<T> sums, const Read entries, int64_t first, int64_t last, T* scores,
          T* pooled) {
  for (int64_t sample = first; sample < last; ++sample) {
    const int start = entries.starts[sample], end = entries.starts[sample + 1];
    Vec<T> score{};
    for_each_vector<T>(sums.width, [&](auto part) IOFM_ALWAYS_INLINE {
      Vec<T> total{}, products{};
      for (int entry = start, next; entry < end; entry = next) {
        next = entries.field_end(entry, end);
        const Vec<T> embedding = embed_field(sums, entries, entry, next, part);
        products += total * embedding;
        total += embedding;
      }
      score += products;
      if (pooled) part.write(pooled + sample * sums.width, products);
      if (sums.totals) part.write(sums.totals + sample * sums.width, total);
    });
    if (!pooled) scores[sample] += sum_lanes<T>(score);
  }
}

template <typename T, typename Read>
void differentiate_pool(const Sums<T> sums, const Read entries, int64_t batch,
                        const SumGradients<T> gradients) {
  const int64_t width = sums.width;
  for (int64_t sample = 0; sample < batch; ++sample) {
    const int start = entries.starts[sample], end = entries.starts[sample + 1];
    for_each_vector<T>(sums.width, [&](auto part) IOFM_ALWAYS_INLINE {
      const Vec<T> upstream = gradients.pooled ? part.read(gradients.pooled + sample * width)
                                               : splat<Vec<T>>(gradients.scores[sample]);
      const Vec<T> total = part.read(sums.totals + sample * width);
      for (int entry = start, next; entry < end; entry = next) {
        next = entries.field_end(entry, end);
        if (next == entry + 1 && !owns(gradients, entry)) continue;
        // Of this thread's, or it would take the line from another.
        const int coming = entry + (owns(gradients, entry + kEntriesAhead) ? kEntriesAhead : 0);
        __builtin_prefetch(gradients.table + gradients.targets[coming] * width + part.first);
        const Vec<T> gradient = upstream * (total - embed_field(sums, entries, entry, next, part));
        for (int at = entry; at < next; ++at) {
          if (!owns(gradients, at)) continue;
          part.add(gradients.table + gradients.targets[at] * width, entries.value(at) * gradient);
        }
      }
    });
  }
}

}  // namespace
}  // namespace iofm::cpu
