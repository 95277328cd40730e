// Compiled once for each instruction set, with IOFM_ISA as its name.

#include "cpu/sums/field_aware.h"
#include "cpu/sums/pooled.h"

namespace iofm::cpu {
namespace {

bool is_pooled(Pairs pairs) { return pairs == Pairs::kPooled || pairs == Pairs::kSummed; }

template <typename T, typename Read>
void score_linear(const T* linear, const Read entries, int64_t first, int64_t last, T bias,
                  T* scores) {
  for (int64_t sample = first; sample < last; ++sample) {
    T total = 0;
    for (int entry = entries.starts[sample]; entry < entries.starts[sample + 1]; ++entry) {
      total += entries.value(entry) * linear[entries.rows[entry]];
    }
    scores[sample] = total + bias;
  }
}

template <typename T>
void forward(const Sums<T>& sums, int64_t first, int64_t last, T bias, T* scores, T* pooled,
             T* scratch) {
  with_reader(sums.entries, [&](auto entries) {
    score_linear(sums.linear, entries, first, last, bias, scores);
    if (is_pooled(sums.pairs)) pool(sums, entries, first, last, scores, pooled);
  });
  if (sums.pairs != Pairs::kFieldAware) return;
  with_field_aware(sums, scratch, [&](auto pairs) {
    for (int64_t sample = first; sample < last; ++sample) scores[sample] += pairs.score(sample);
  });
}

template <typename T, typename Read>
void differentiate_linear(const Read entries, int64_t batch, const SumGradients<T> gradients) {
  for (int64_t sample = 0; sample < batch; ++sample) {
    const T upstream = gradients.scores[sample];
    for (int entry = entries.starts[sample]; entry < entries.starts[sample + 1]; ++entry) {
      if (!owns(gradients, entry)) continue;
      gradients.linear[gradients.targets[entry]] += upstream * entries.value(entry);
    }
  }
}

template <typename T>
void backward(const Sums<T>& sums, int64_t batch, const SumGradients<T>& gradients, T* scratch) {
  with_reader(sums.entries, [&](auto entries) {
    differentiate_linear(entries, batch, gradients);
    if (is_pooled(sums.pairs)) differentiate_pool(sums, entries, batch, gradients);
  });
  if (sums.pairs != Pairs::kFieldAware) return;
  with_field_aware(sums, scratch, [&, gradients](auto pairs) {
    for (int64_t sample = 0; sample < batch; ++sample) pairs.differentiate(sample, gradients);
  });
}

template <typename T>
int64_t scratch_size(const Sums<T>& sums) {
  return sums.pairs == Pairs::kFieldAware ? FieldAware<T, kLanes<T>>::scratch_size(sums) : 0;
}

}  // namespace

template <Isa kIsa, typename T>
SumLoops<T> sum_loops() {
  return {forward<T>, backward<T>, scratch_size<T>};
}

template SumLoops<float> sum_loops<Isa::IOFM_ISA, float>();
template SumLoops<double> sum_loops<Isa::IOFM_ISA, double>();

}  // namespace iofm::cpu
