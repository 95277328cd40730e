// One pass over the rows that a gradient names: catch up, sum the row's copies, take the step.
// Each row belongs to one thread, so results do not depend on the number of threads.
#include "optim.h"

#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "optim_math.h"
#include "optim_rows.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#if !defined(__x86_64__) || !defined(__GLIBC__) || defined(__clang__)
#define IOFM_FOR_EACH_ISA
#elif __GNUC__ >= 12  // which has a name for AVX2 with FMA
#define IOFM_FOR_EACH_ISA __attribute__((target_clones("avx512f", "arch=x86-64-v3", "default")))
#else
#define IOFM_FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default")))
#endif

// A loop that has been unrolled first may not become vector code.
#define IOFM_OVER_LANES _Pragma("GCC unroll 1")
#ifdef __clang__
#define IOFM_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define IOFM_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace iofm::optim {
namespace {

constexpr int64_t kAll = -1;                // in place of a count of entries: every row
constexpr int64_t kTaskElements = 8192;     // the work that a thread takes at a time
constexpr int64_t kSerialElements = 32768;  // below this, waking threads costs more than it saves
constexpr int64_t kBlockElements = 1024;    // of each array: worked on while as many are prefetched
constexpr int64_t kEntriesAhead = 16;
constexpr int64_t kCacheLine = 64;

using RuleFields = std::tuple<bool, double, double, double, double>;
using TargetFields =
    std::tuple<uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, int64_t, int64_t, bool>;

struct Target {
  uintptr_t param, mean, squares, clock, row_clock;
  int64_t rows, elements;
  bool is_double;
};

struct Pass {
  Rule rule;
  double lr;
  Target target;
  uintptr_t grad;           // 0: only catch up
  const RowGroups* groups;  // null: every row
};

template <typename Struct, typename Tuple>
Struct unpack(const Tuple& fields) {
  return std::apply([](auto... field) { return Struct{field...}; }, fields);
}

// Idle rows decay into the subnormal range, where some x86 cores are a hundred times slower.
struct FlushSubnormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

IOFM_OPTIM_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

// A choice by a factor of 1 or 0: of ?: the compiler makes branches, or slow masked stores.
template <typename T>
IOFM_OPTIM_INLINE T blend(T factor, T chosen, T other) {
  return factor * chosen + (1 - factor) * other;
}

// One thread's part in a pass. kWidth is the row's width where the compiler should know it, or 0.
template <typename T, bool kAdam, int kWidth>
class Worker {
  static constexpr int kBlockRows = kWidth == 1 ? 64 : 16;

 public:
  explicit Worker(const Pass& pass)
      : pass_(pass),
        param_(reinterpret_cast<T*>(pass.target.param)),
        mean_(reinterpret_cast<T*>(kAdam ? pass.target.mean : pass.target.squares)),
        squares_(reinterpret_cast<T*>(pass.target.squares)),
        grad_(reinterpret_cast<const T*>(pass.grad)),
        row_clock_(reinterpret_cast<Clock*>(pass.target.row_clock)),
        now_(*reinterpret_cast<Clock*>(pass.target.clock)),
        width_(pass.target.elements / pass.target.rows),
        step_(pass.rule, pass.lr, now_.steps + 1) {}

  IOFM_FOR_EACH_ISA void update_elements(int64_t begin, int64_t end) {
    descend<T, kAdam>(step_, grad_ + begin, param_ + begin, mean_ + begin, squares_ + begin,
                      end - begin);
  }

  IOFM_FOR_EACH_ISA void update_rows(int64_t begin, int64_t end) {
    const int64_t block = std::clamp<int64_t>(kBlockElements / width(), 1, kBlockRows);
    const int64_t ahead = std::max<int64_t>(block, 2);
    const Clock after = grad_ ? Clock{now_.steps + 1, now_.rates + pass_.lr} : now_;
    if (grad_) total_.resize(width());
    for (int64_t first = begin; first < end; first += block) {
      const int64_t last = std::min(first + block, end);
      int count = 0;
      for (int64_t i = first; i < last; ++i) {
        if (pass_.groups && i + ahead < end) prefetch_row(row_at(i + ahead));
        if (!row_clock_) continue;
        const Clock clock = std::exchange(row_clock_[row_at(i)], after);
        behind_.at[count] = row_at(i) * width();
        behind_.steps[count] = now_.steps - clock.steps;
        behind_.rates[count] = now_.rates - clock.rates;
        count += now_.steps > clock.steps;
      }
      if (count) replay(count);
      if (grad_) descend_rows(first, int(last - first));
    }
  }

 private:
  // The rows of a block that have missed steps. Loops over all kBlockRows become vector code.
  struct Behind {
    int64_t at[kBlockRows];  // the row's first element
    double steps[kBlockRows], rates[kBlockRows];
    double first_power[kBlockRows], second_power[kBlockRows];  // betas, to the steps it has taken
    T mean_lr[kBlockRows];
  };

  // Rows of one number, side by side.
  struct Lanes {
    T param[kBlockRows], mean[kBlockRows], squares[kBlockRows];
  };

  IOFM_OPTIM_INLINE void to_lane(int lane, int64_t at) {
    lanes_.param[lane] = param_[at];
    lanes_.squares[lane] = squares_[at];
    if constexpr (kAdam) lanes_.mean[lane] = mean_[at];
  }

  IOFM_OPTIM_INLINE void from_lane(int lane, int64_t at) const {
    param_[at] = lanes_.param[lane];
    squares_[at] = lanes_.squares[lane];
    if constexpr (kAdam) mean_[at] = lanes_.mean[lane];
  }

  IOFM_OPTIM_INLINE int64_t width() const { return kWidth ? kWidth : width_; }

  IOFM_OPTIM_INLINE int64_t row_at(int64_t i) const {
    return pass_.groups ? pass_.groups->rows[i] : i;
  }

  IOFM_OPTIM_INLINE void prefetch_row(int64_t row) const {
    if (row_clock_) prefetch(row_clock_ + row);
    const int64_t first = row * width(), last = first + std::min(width(), kBlockElements);
    for (int64_t at = first; at < last; at += kCacheLine / sizeof(T)) {
      prefetch(param_ + at);
      prefetch(squares_ + at);
      if constexpr (kAdam) prefetch(mean_ + at);
    }
  }

  IOFM_OPTIM_INLINE const T* sum_copies(int64_t group) {
    if (pass_.groups->is_one_to_one) return grad_ + group * width();
    const std::vector<int32_t>& entries = pass_.groups->entries;
    const int64_t first = pass_.groups->starts[group], last = pass_.groups->starts[group + 1];
    const int64_t final_entry = int64_t(entries.size()) - 1;
    const T* sum = nullptr;
    for (int64_t e = first; e < last; ++e) {
      prefetch(grad_ + entries[std::min(e + kEntriesAhead, final_entry)] * width());
      const T* copy = grad_ + entries[e] * width();
      if (sum) {
        T* total = total_.data();
#pragma omp simd
        for (int64_t i = 0; i < width(); ++i) total[i] = sum[i] + copy[i];
        copy = total;
      }
      sum = copy;
    }
    return sum;
  }

  IOFM_OPTIM_INLINE void descend_rows(int64_t first, int count) {
    if constexpr (kWidth == 1) {
      T grads[kBlockRows] = {};
      for (int i = 0; i < count; ++i) {
        to_lane(i, row_at(first + i));
        grads[i] = *sum_copies(first + i);
      }
      descend<T, kAdam>(step_, grads, lanes_.param, lanes_.mean, lanes_.squares, kBlockRows);
      for (int i = 0; i < count; ++i) from_lane(i, row_at(first + i));
    } else {
      for (int64_t i = first; i < first + count; ++i) {
        const int64_t at = row_at(i) * width();
        descend<T, kAdam>(step_, sum_copies(i), param_ + at, mean_ + at, squares_ + at, width());
      }
    }
  }

  // A stretch waits for the one before, so rows take turns: through the stretches of the usual
  // lengths, and then through each row's last.
  IOFM_OPTIM_INLINE void replay(int count) {
    if (!spans_) spans_.emplace(pass_.rule);
    stages_.resize(2 * std::max(width(), kBlockElements));
    Behind& rows = behind_;
    double most = 0;
    for (int i = 0; i < count; ++i) {
      if (kWidth == 1) to_lane(i, rows.at[i]);
      most = std::max(most, rows.steps[i]);
      if (!kAdam) continue;
      const Betas before = spans_->half_power(2 * int64_t(now_.steps - rows.steps[i]));
      rows.first_power[i] = before.first;
      rows.second_power[i] = before.second;
    }
    IOFM_OVER_LANES for (int i = 0; i < kBlockRows; ++i) {
      rows.mean_lr[i] = T(rows.rates[i]) / T(rows.steps[i]);
      rows.steps[i] = i < count ? rows.steps[i] : 0;
    }
    for (int round = 1, usual = 1; round < kMaxStretches && most > usual; ++round) {
      const Span<T> span = spans_->of<T, kAdam>(usual, spans_->powers(usual));
      take_stretch(count, usual, [&](int) IOFM_OPTIM_LAMBDA -> const Span<T>& { return span; });
      most -= usual;
      usual = (1 << round) / 2;
    }
    double powers[4][kBlockRows] = {};
    for (int i = 0; kAdam && i < count; ++i) {
      const auto [whole, middle] = spans_->powers(int64_t(rows.steps[i]));
      powers[0][i] = whole.first, powers[1][i] = whole.second;
      powers[2][i] = middle.first, powers[3][i] = middle.second;
    }
    take_stretch(count, 0, [&](int i) IOFM_OPTIM_LAMBDA {
      return spans_->of<T, kAdam>(rows.steps[i],
                                  {{powers[0][i], powers[1][i]}, {powers[2][i], powers[3][i]}});
    });
    for (int i = 0; kWidth == 1 && i < count; ++i) from_lane(i, rows.at[i]);
  }

  // For each row that lacks more than `usual` steps: the stretch span_of(row), of so many steps.
  template <typename SpanOf>
  IOFM_OPTIM_INLINE void take_stretch(int count, double usual, SpanOf span_of) {
    Behind& rows = behind_;
    Drifts<T, kAdam, kBlockRows> drifts;
    drifts.decay = step_.decay, drifts.eps = step_.eps;
    IOFM_OVER_LANES for (int i = 0; i < kBlockRows; ++i) {
      const Span<T>& span = span_of(i);
      const Betas& middle = span.powers.middle;
      const T first = kAdam ? 1 / T(1 - rows.first_power[i] * middle.first) : 1;
      const T second = kAdam ? 1 / T(1 - rows.second_power[i] * middle.second) : 1;
      drifts.set(i, span.corrected(first, second), rows.mean_lr[i]);
    }
    T is_due[kBlockRows];
    IOFM_OVER_LANES for (int i = 0; i < kBlockRows; ++i) {
      const double due = 0.5 + std::copysign(0.5, rows.steps[i] - usual - 0.5);
      const Betas whole = span_of(i).powers.whole;
      is_due[i] = T(due);
      rows.steps[i] -= due * usual;
      rows.first_power[i] *= blend(due, whole.first, 1.0);
      rows.second_power[i] *= blend(due, whole.second, 1.0);
    }
    kWidth == 1 ? drift_lanes(drifts, is_due) : drift_rows(drifts, is_due, count);
  }

  IOFM_OPTIM_INLINE void drift_lanes(const Drifts<T, kAdam, kBlockRows>& drifts, const T* is_due) {
    T divisors[kBlockRows], pushes[kBlockRows];
    IOFM_OVER_LANES for (int i = 0; i < kBlockRows; ++i) {
      divisors[i] = drifts[i].divisor(lanes_.param[i], lanes_.squares[i]);
    }
    IOFM_OVER_LANES for (int i = 0; i < kBlockRows; ++i) {
      pushes[i] = drifts[i].push(lanes_.param[i], lanes_.mean[i], divisors[i]);
    }
    IOFM_OVER_LANES for (int i = 0; i < kBlockRows; ++i) {
      T param = lanes_.param[i], mean = lanes_.mean[i], squares = lanes_.squares[i];
      drifts[i].apply(divisors[i], pushes[i], param, mean, squares);
      lanes_.param[i] = blend(is_due[i], param, lanes_.param[i]);
      lanes_.mean[i] = blend(is_due[i], mean, lanes_.mean[i]);
      lanes_.squares[i] = blend(is_due[i], squares, lanes_.squares[i]);
    }
  }

  IOFM_OPTIM_INLINE void drift_rows(const Drifts<T, kAdam, kBlockRows>& drifts, const T* is_due,
                                    int count) {
    int due[kBlockRows], due_count = 0;  // a branch on each would be unpredictable
    for (int i = 0; i < count; due_count += is_due[i++] > 0) due[due_count] = i;
    T *const param = param_, *const mean = mean_, *const squares = squares_;
    T *const divisors = stages_.data(), *const pushes = divisors + stages_.size() / 2;
    const int64_t numbers = width();
    // Calls body(drift, place in the table, place in the stages) on each number of the due rows.
    const auto for_each_number = [&](auto body) IOFM_OPTIM_LAMBDA {
      for (int n = 0; n < due_count; ++n) {
        const Drift<T, kAdam> drift = drifts[due[n]];
        const int64_t at = behind_.at[due[n]];
        IOFM_INDEPENDENT for (int64_t i = 0; i < numbers; ++i) body(drift, at + i, n * numbers + i);
      }
    };
    for_each_number([=](const auto& drift, int64_t at, int64_t i)
                        IOFM_OPTIM_LAMBDA { divisors[i] = drift.divisor(param[at], squares[at]); });
    for_each_number([=](const auto& drift, int64_t at, int64_t i) IOFM_OPTIM_LAMBDA {
      pushes[i] = drift.push(param[at], mean[at], divisors[i]);
    });
    for_each_number([=](const auto& drift, int64_t at, int64_t i) IOFM_OPTIM_LAMBDA {
      drift.apply(divisors[i], pushes[i], param[at], mean[at], squares[at]);
    });
  }

  const Pass& pass_;
  T *const param_, *const mean_, *const squares_;  // Adagrad never reads mean_
  const T* const grad_;
  Clock* const row_clock_;
  const Clock now_;
  const int64_t width_;
  const Step<T> step_;
  std::vector<T> total_, stages_;
  std::optional<Spans> spans_;
  Behind behind_{};
  Lanes lanes_{};
};

template <typename T, bool kAdam, int kWidth>
void share_out(const Pass& pass, [[maybe_unused]] int threads) {
  const Target& target = pass.target;
  const bool dense = pass.grad && !pass.groups;
  const int64_t rows = pass.groups ? int64_t(pass.groups->rows.size()) : target.rows;
  const int64_t items = dense ? target.elements : rows;
  // A narrow row costs as much as one vector.
  const int64_t item_cost = dense ? 1 : std::max<int64_t>(target.elements / target.rows, 16);
  const int64_t task = std::max<int64_t>(kTaskElements / item_cost, 1);
#pragma omp parallel num_threads(threads) if (items * item_cost > kSerialElements)
  {
    [[maybe_unused]] const FlushSubnormals flush;
    Worker<T, kAdam, kWidth> worker(pass);
#pragma omp for schedule(dynamic) nowait
    for (int64_t begin = 0; begin < items; begin += task) {
      const int64_t end = std::min(begin + task, items);
      dense ? worker.update_elements(begin, end) : worker.update_rows(begin, end);
    }
  }
}

template <bool kAdam>
void run_as(const Pass& pass, int threads) {
  const int64_t width = pass.target.elements / pass.target.rows;
  if (pass.target.is_double) return share_out<double, kAdam, 0>(pass, threads);
  if (width == 1) return share_out<float, kAdam, 1>(pass, threads);
  if (width == 16) return share_out<float, kAdam, 16>(pass, threads);
  share_out<float, kAdam, 0>(pass, threads);
}

void run(const Pass& pass, int threads) {
  if (pass.target.elements == 0) return;
  pass.rule.adam ? run_as<true>(pass, threads) : run_as<false>(pass, threads);
}

// An update is a target, its gradient's values, their rows, and the count of those (kAll: dense).
void step(const RuleFields& rule, double lr,
          const std::vector<std::tuple<TargetFields, uintptr_t, uintptr_t, int64_t>>& updates,
          int threads) {
  std::vector<Pass> passes;
  std::vector<std::unique_ptr<RowGroups>> groupings;
  const int64_t* grouped_index = nullptr;
  int64_t grouped_count = kAll, grouped_rows = 0;
  // Group first, so that a bad gradient leaves every parameter as it was.
  for (const auto& [fields, grad, address, count] : updates) {
    const auto target = unpack<Target>(fields);
    const auto* index = reinterpret_cast<const int64_t*>(address);
    // A model's tables are usually read with the same ids.
    if (count != kAll && !(count == grouped_count && target.rows == grouped_rows &&
                           std::equal(index, index + count, grouped_index))) {
      groupings.push_back(std::make_unique<RowGroups>());
      groupings.back()->find(index, count, target.rows, true);
      if (!groupings.back()->is_one_to_one && int64_t(groupings.back()->entries.size()) != count)
        throw std::invalid_argument("a sparse gradient names a row outside its table of " +
                                    std::to_string(target.rows) + " rows");
      std::tie(grouped_index, grouped_count, grouped_rows) = std::tie(index, count, target.rows);
    }
    passes.push_back(
        {unpack<Rule>(rule), lr, target, grad, count == kAll ? nullptr : groupings.back().get()});
  }
  for (const Pass& pass : passes) {
    run(pass, threads);
    Clock& clock = *reinterpret_cast<Clock*>(pass.target.clock);
    clock = {clock.steps + 1, clock.rates + lr};
  }
}

void catch_up(const RuleFields& rule, const std::vector<TargetFields>& targets, uintptr_t index,
              int64_t count, int threads) {
  RowGroups groups;
  int64_t grouped_rows = -1;
  for (const TargetFields& fields : targets) {
    const auto target = unpack<Target>(fields);
    if (count != kAll && target.rows != grouped_rows) {
      groups.find(reinterpret_cast<const int64_t*>(index), count, target.rows, false);
      grouped_rows = target.rows;
    }
    run({unpack<Rule>(rule), 0, target, 0, count == kAll ? nullptr : &groups}, threads);
  }
}

}  // namespace
}  // namespace iofm::optim

void iofm::bind_optimizers(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("optimizer_step", &optim::step, without_gil);
  module.def("optimizer_catch_up", &optim::catch_up, without_gil);
}
