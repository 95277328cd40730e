// Compiled once for each instruction set, with IOFM_ISA as its name.

#include "cpu/sums/field_aware.h"
#include "cpu/sums/pooled.h"

namespace iofm::cpu {
namespace {

template <typename T>
void forward(const Sums<T>& sums, int64_t first, int64_t last, T bias, T* scores, T* pooled,
             T* scratch) {
  const Entries<T> entries = sums.entries;
  for (int64_t sample = first; sample < last; ++sample) {
    T total = 0;
    for (int entry = entries.starts[sample]; entry < entries.starts[sample + 1]; ++entry) {
      __builtin_prefetch(sums.linear + entries.rows[entry + kEntriesAhead]);
      total += value_of(entries, entry) * sums.linear[entries.rows[entry]];
    }
    scores[sample] = total + bias;
  }
  if (sums.pairs == Pairs::kPooled) pool(sums, first, last, pooled);
  if (sums.pairs == Pairs::kFieldAware) add_field_aware(sums, first, last, scores, scratch);
}

template <typename T>
void differentiate_linear(const Entries<T> entries, int64_t batch,
                          const SumGradients<T> gradients) {
  for (int64_t sample = 0; sample < batch; ++sample) {
    const T upstream = gradients.scores[sample];
    for (int entry = entries.starts[sample]; entry < entries.starts[sample + 1]; ++entry) {
      if (!owns(gradients, entry)) continue;
      gradients.linear[gradients.targets[entry]] += upstream * value_of(entries, entry);
    }
  }
}

template <typename T>
void backward(const Sums<T>& sums, int64_t batch, const SumGradients<T>& gradients, T* scratch) {
  differentiate_linear(sums.entries, batch, gradients);
  if (sums.pairs == Pairs::kPooled) differentiate_pool(sums, batch, gradients);
  if (sums.pairs == Pairs::kFieldAware) differentiate_field_aware(sums, batch, gradients, scratch);
}

template <typename T>
int64_t scratch_size(const Sums<T>& sums) {
  return sums.pairs == Pairs::kFieldAware ? Partners<T, kLanes<T>>::scratch_size(sums) : 0;
}

}  // namespace

template <Isa kIsa, typename T>
SumLoops<T> sum_loops() {
  return {forward<T>, backward<T>, scratch_size<T>};
}

template SumLoops<float> sum_loops<Isa::IOFM_ISA, float>();
template SumLoops<double> sum_loops<Isa::IOFM_ISA, double>();

}  // namespace iofm::cpu
