// Compiled once for each instruction set, with IOFM_ISA as its name.

#include "cpu/backward.h"
#include "cpu/forward.h"
#include "cpu/list_slots.h"
#include "cpu/panel.h"
#include "cpu/softmax.h"

namespace iofm::cpu {
namespace {

template <typename T>
void fill(T* target, T value, int count) {
  int i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(target + i, splat<Vec<T>>(value));
  store_first(target + i, splat<Vec<T>>(value), count - i);
}

template <typename T>
void add(T* target, const T* source, int64_t count) {
  for (int64_t i = 0; i < count; ++i) target[i] += source[i];
}

template <typename T>
void scale_rows(const T* const* rows, const T* scales, int count, int embed, T* target,
                int target_width) {
  const int whole = embed - embed % kLanes<T>, rest = embed - whole;
  for (int row = 0; row < count; ++row, target += target_width) {
    const T *source = rows[row], scale = scales ? scales[row] : T(1);
    for (int i = 0; i < whole; i += kLanes<T>) store(target + i, scale * load(source + i));
    if (!rest) continue;
    const Vec<T> last = scale * load_first(source + whole, rest);
    target_width > embed ? store(target + whole, last) : store_first(target + whole, last, rest);
  }
}

template <typename T>
T scale_and_dot(T* target, const T* source, T scale, const T* weight, int count) {
  for (int i = 0; i < count; ++i) target[i] = scale * source[i];
  Vec<T> sum{};
  for (int i = 0; i < count; i += kLanes<T>) sum += load(source + i) * load(weight + i);
  return sum_lanes<T>(sum);
}

}  // namespace

template <Isa kIsa, typename T>
Loops<T> loops() {
  return {kLanes<T>,        kBFloat16Products,
          list_slots,       score_items<T>,
          score_panel<T>,   differentiate_items<T>,
          start_buckets<T>, empty_buckets<T>,
          attend<T>,        differentiate_attention<T>,
          fill<T>,          add<T>,
          scale_rows<T>,    widen_rows<T>,
          narrow_rows<T>,   scale_and_dot<T>};
}

template Loops<float> loops<Isa::IOFM_ISA, float>();
#ifndef __AVX512BF16__
template Loops<double> loops<Isa::IOFM_ISA, double>();
#endif

}  // namespace iofm::cpu
