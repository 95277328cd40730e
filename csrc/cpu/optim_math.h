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

// One number's way through a stretch, in three stages. As one chain, a square root and a division
// would leave the core waiting; a loop over many numbers for each stage keeps it busy.
template <typename T, bool kAdam>
struct Drift {
  T decay, eps, keep_mean, keep, gain, keep_held, gain_held, coast, drive;
  T stiffness, offset, feedback;

  IOFM_OPTIM_INLINE T divisor(T param, T squares) const {
    const T pull = decay * param;
    return std::sqrt(keep_held * squares + gain_held * pull * pull) + eps;
  }

  IOFM_OPTIM_INLINE T push(T param, T mean, T divisor) const {
    const T force = drive * (decay * param);
    return (kAdam ? force + coast * mean : force) / (divisor * (divisor + stiffness) + offset);
  }

  IOFM_OPTIM_INLINE void apply(T divisor, T push, T& param, T& mean, T& squares) const {
    const T pull = decay * param, move = push * (divisor + stiffness / 2);
    const T mean_pull = pull - feedback * push * (divisor + stiffness);
    param -= move;
    squares = keep * squares + gain * std::abs(mean_pull * (pull - feedback * move));
    if constexpr (kAdam) mean = keep_mean * mean + (1 - keep_mean) * mean_pull;
  }
};

// The Drifts of several rows, member by member, so that a loop which sets them becomes vector code.
template <typename T, bool kAdam, int kRows>
struct Drifts {
  T decay, eps;
  T keep_mean[kRows], keep[kRows], gain[kRows], keep_held[kRows], gain_held[kRows];
  T coast[kRows], drive[kRows], stiffness[kRows], offset[kRows], feedback[kRows];

  IOFM_OPTIM_INLINE void set(int row, const Stretch<T> s, T lr) {
    keep_mean[row] = s.keep_mean, keep[row] = s.keep, gain[row] = s.gain;
    keep_held[row] = s.keep_held, gain_held[row] = s.gain_held;
    coast[row] = lr * s.coast, drive[row] = lr * s.drive;
    stiffness[row] = 2 * s.implicit * decay * drive[row];
    // The floor keeps 0 / 0 out of a row that has never had a gradient.
    offset[row] = std::max(stiffness[row] * stiffness[row] / 2, T(1e-37));
    feedback[row] = s.implicit * decay;
  }

  IOFM_OPTIM_INLINE Drift<T, kAdam> operator[](int row) const {
    return {decay,          eps,        keep_mean[row], keep[row],      gain[row],   keep_held[row],
            gain_held[row], coast[row], drive[row],     stiffness[row], offset[row], feedback[row]};
  }
};

}  // namespace iofm::optim
