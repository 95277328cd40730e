// The arithmetic of Adagrad and Adam on one row. iofm_ext/optim/reference.py defines it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

// Inlined loops take on the instruction set of the function that calls them.
#define IOFM_OPTIM_LAMBDA __attribute__((always_inline))
#define IOFM_OPTIM_INLINE inline IOFM_OPTIM_LAMBDA

namespace iofm::optim {

constexpr int kMaxStretches = 16;  // of 1, 1, 2, 4, ... steps; the last takes all that is left

struct Rule {
  bool adam;
  double beta1, beta2, eps, weight_decay;
};

struct Clock {
  double steps;
  double rates;  // the sum of those steps' learning rates
};

// The constants of one step with a gradient.
template <typename T>
struct Step {
  T decay, keep_mean, gain_mean, keep, gain, rate, root_scale, eps;

  Step(const Rule& rule, double lr, double number)
      : decay(rule.weight_decay),
        keep_mean(rule.beta1),
        gain_mean(1 - rule.beta1),
        keep(rule.adam ? rule.beta2 : 1),
        gain(rule.adam ? 1 - rule.beta2 : 1),
        rate(rule.adam ? lr / (1 - std::pow(rule.beta1, number)) : lr),
        root_scale(rule.adam ? 1 / std::sqrt(1 - std::pow(rule.beta2, number)) : 1),
        eps(rule.eps) {}
};

template <typename T, bool kAdam>
IOFM_OPTIM_INLINE void descend(const Step<T> s, const T* __restrict grad, T* __restrict param,
                               T* __restrict mean, T* __restrict squares, int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
    T g = grad[i] + s.decay * param[i];
    squares[i] = s.keep * squares[i] + s.gain * g * g;
    if constexpr (kAdam) g = mean[i] = s.keep_mean * mean[i] + s.gain_mean * g;
    param[i] -= s.rate * g / (std::sqrt(squares[i]) * s.root_scale + s.eps);
  }
}

// The constants of several steps without a gradient, taken in one go.
template <typename T>
struct Stretch {
  T keep_mean, keep, gain;  // how the moments change over the whole stretch
  T keep_held, gain_held;   // the squares in its middle, bias correction included
  T coast, drive;           // steps' worth of the old mean and of the L2 term, likewise
  T implicit;               // 1/2; 0 for a single step, which is then exact
};

// beta^(n / 2) from a table for each base-64 digit of n: pow() would cost more than a row.
class HalfPowers {
 public:
  explicit HalfPowers(double beta) : beta_(beta) {
    double base = std::sqrt(beta);
    for (auto& digit : digits_) {
      digit[0] = 1;
      for (int i = 1; i < 64; ++i) digit[i] = digit[i - 1] * base;
      base *= digit[63];
    }
  }

  IOFM_OPTIM_INLINE double operator()(int64_t n) const {
    if (n < 4096) return digits_[0][n & 63] * digits_[1][n >> 6];
    if (n >> 24) return std::pow(beta_, n / 2.0);
    return (digits_[0][n & 63] * digits_[1][(n >> 6) & 63]) *
           (digits_[2][(n >> 12) & 63] * digits_[3][n >> 18]);
  }

 private:
  double beta_;
  double digits_[4][64];
};

// A power of beta1, and the same power of beta2.
struct Betas {
  double first, second;
};

struct Powers {
  Betas whole, middle;  // to the power of a stretch's length, and of (length + 1) / 2
};

// What a stretch's constants owe to its length alone.
template <typename T>
struct Span {
  Stretch<T> uncorrected;
  Powers powers;

  // With Adam's bias corrections of the two moments, in the middle of the stretch.
  IOFM_OPTIM_INLINE Stretch<T> corrected(T first, T second) const {
    Stretch<T> s = uncorrected;
    s.coast *= first;
    s.drive *= first;
    s.keep_held *= second;
    s.gain_held *= second;
    return s;
  }
};

class Spans {
 public:
  explicit Spans(const Rule& rule)
      : first_(rule.beta1), second_(rule.beta2), full_coast_(rule.beta1 / (1 - rule.beta1)) {}

  IOFM_OPTIM_INLINE Betas half_power(int64_t n) const { return {first_(n), second_(n)}; }

  IOFM_OPTIM_INLINE Powers powers(int64_t length) const {
    return {half_power(2 * length), half_power(length + 1)};
  }

  template <typename T, bool kAdam>
  IOFM_OPTIM_INLINE Span<T> of(double length, Powers powers) const {
    const T n = length, implicit = n > 1 ? 0.5 : 0;
    if constexpr (!kAdam) return {{0, 1, n, 1, (n + 1) / 2, 0, n, implicit}, {}};
    const auto [whole, middle] = powers;
    const double coast = full_coast_ * (1 - whole.first);
    return {{T(whole.first), T(whole.second), T(1 - whole.second), T(middle.second),
             T(1 - middle.second), T(coast), T(length - coast), implicit},
            powers};
  }

 private:
  HalfPowers first_, second_;
  double full_coast_;
};

template <typename T, bool kAdam>
IOFM_OPTIM_INLINE void drift(const Stretch<T> s, T lr, T decay, T eps, T* __restrict param,
                             T* __restrict mean, T* __restrict squares, int64_t width) {
  const T stiffness = 2 * s.implicit * lr * decay * s.drive, feedback = s.implicit * decay;
  // The floor keeps 0 / 0 out of a row that has never had a gradient.
  const T offset = std::max(stiffness * stiffness / 2, T(1e-37));
  for (int64_t i = 0; i < width; ++i) {
    const T pull = decay * param[i];
    const T divisor = std::sqrt(s.keep_held * squares[i] + s.gain_held * pull * pull) + eps;
    T push = s.drive * pull;
    if constexpr (kAdam) push += s.coast * mean[i];
    push = lr * push / (divisor * (divisor + stiffness) + offset);
    const T move = push * (divisor + stiffness / 2);
    const T mean_pull = pull - feedback * push * (divisor + stiffness);
    param[i] -= move;
    squares[i] = s.keep * squares[i] + s.gain * std::abs(mean_pull * (pull - feedback * move));
    if constexpr (kAdam) mean[i] = s.keep_mean * mean[i] + (1 - s.keep_mean) * mean_pull;
  }
}

}  // namespace iofm::optim
