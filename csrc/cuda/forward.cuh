// Forward: pair products, attention network, softmax and weighting in one pass.
//
// A block owns a tile of 16 samples and a run of its pairs (all of them unless the batch is
// small). The 16 rows of an mma are the tile's samples at one pair, so I and O broadcast. In each
// round a warp takes two pairs and forms their X in registers. On narrow shapes a step, which ends
// in a barrier, holds many rounds. On wide ones a round takes a step for each pass over the units
// and each run of slices.
//
// Where pairs are few, several warps share two of them: each takes other units or, if one warp
// holds them all, other slices.
#pragma once

#include "cuda/forward_product.cuh"
#include "cuda/forward_rows.cuh"

namespace iofm::cuda {

IOFM_DEVICE float negative_part(float x) { return ptx::negative_part(x); }
IOFM_DEVICE double negative_part(double x) { return x > 0 ? 0 : x; }

// Shifts the sign of x into `bits`.
IOFM_DEVICE uint32_t push_sign(uint32_t bits, float x) {
  return __funnelshift_l(__float_as_uint(x), bits, 1);
}
IOFM_DEVICE uint32_t push_sign(uint32_t bits, double x) { return bits << 1 | (x < 0); }

template <typename T, Math kMath, int kUnits, bool kOneSlice>
class ForwardBlock : ForwardRows<T, kMath, kUnits, kOneSlice> {
  using Base = ForwardRows<T, kMath, kUnits, kOneSlice>;
  using Base::arguments, Base::problem, Base::plan, Base::tile, Base::slices, Base::passes,
      Base::pass_units, Base::first_pair, Base::pair_count, Base::rows, Base::pair_fields,
      Base::units, Base::kAllUnits, Base::staged;
  using Number = Sum<T>;
  using Columns = decltype(load_columns<kMath>(static_cast<const T*>(nullptr)));
  static constexpr int kTiles = kUnits / 8;
  static constexpr bool kMayRescore =  // see `rescores` in plan.h
      std::is_same_v<T, float> && (kOneSlice || kMath == Math::kCores);

  const Place place;
  const int words = kAllUnits ? 1 : plan.words;
  const int sharers = kOneSlice ? 1 : plan.sharers;
  const int pair_warp = kOneSlice ? place.warp : place.warp & (plan.pair_warps - 1);
  const int sharer = kOneSlice ? 0 : place.warp / plan.pair_warps;
  const uint32_t key = sample_key(problem, tile* kTile + place.lane % kTile);

  Number sums[2][kTiles][4];
  Number logits[4] = {}, scores[4] = {};  // the lane's share of z and s, at [2 * pair + half]

  // The thread's own, of sample group + 8 * (member % 2). It waits in shared memory, in the order
  // of the lanes, which has no bank conflict.
  IOFM_DEVICE Softmax<Number>& softmax() const {
    return shared_at<Softmax<Number>>(plan.softmax)[threadIdx.x];
  }

  // Of the tiles before this one.
  IOFM_DEVICE uint64_t saved_pairs() const {
    return uint64_t(blockIdx.x) * uint32_t(problem.pairs);
  }

  IOFM_DEVICE Number& sum_at(int i) { return sums[i / (4 * kTiles)][i / 4 % kTiles][i % 4]; }

  IOFM_DEVICE void clear_sums() {
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) sum_at(i) = -0.0f;  // adding to this takes no instruction
  }

  // s += keep P O, for the lane's columns of one sample.
  template <bool kDropout>
  IOFM_DEVICE void add_scores(const Columns (&products)[2][2], const T* const (&awareness)[2],
                              int pair, int slice) {
    uint32_t keys[2];
#pragma unroll
    for (int half = 0; kDropout && half < 2; ++half)
      keys[half] = from_lane(key, place.group + 8 * half);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Quad<Number> product = widen(products[i / 2][i % 2]);
      const Quad<Number> output_aware = widen(load_columns<kMath>(awareness[i / 2] + kSlice));
      Number shares[2] = {};
#pragma unroll
      for (int couple = 0; couple < 2; ++couple) {
        const Couple<bool> keep = kDropout ? kept(problem, keys[i % 2], pair + i / 2,
                                                  8 * slice + 2 * place.member + couple)
                                           : Couple<bool>{{true, true}};
        const Number *p = product.at + 2 * couple, *o = output_aware.at + 2 * couple;
        if constexpr (kMayRescore) {
          shares[couple] = couple_score<Number>({{p[0], p[1]}}, keep, o[0], o[1]);
        } else {
#pragma unroll
          for (int e = 0; e < 2; ++e) scores[i] += (keep.at[e] ? p[e] : 0) * o[e];
        }
      }
      if constexpr (kMayRescore) scores[i] = shares[0] + shares[1] + (kOneSlice ? -0.f : scores[i]);
    }
  }

  // In these, `number` is the first of the warp's two pairs, within the block.

  // `held` is W, if it is one slice.
  IOFM_DEVICE void multiply(const Step& step, int number, const Columns (&held)[kTiles]) {
    const int first = kAllUnits ? sharer : 0, stride = kAllUnits ? sharers : 1;  // of slices
    const int field_size = plan.field_slots * kTile * kSlice,
              pair_size = 2 * plan.pair_slots * kSlice;
    const T *embeddings[2][2], *awareness[2];
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const int own = min(number + pair, pair_count - 1), slot = own - step.pair;
      const Couple<uint8_t> fields = pair_fields[own];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int field_slot = plan.all_fields ? fields.at[side] : 2 * slot + side;
        embeddings[pair][side] = staged(plan.embeddings, plan.field_slots * kTile, step) +
                                 first * field_size + field_slot * kTile * kSlice + 4 * place.lane;
      }
      awareness[pair] = staged(plan.awareness, 2 * plan.pair_slots, step) + first * pair_size +
                        2 * slot * kSlice + 4 * place.member;
    }
    const T* weights = staged(plan.weights, pass_units, step) + sharer * kUnits * kSlice;

#pragma unroll 1
    for (int slice = first; slice < this->slice_count(step); slice += stride) {
      Columns products[2][2], inputs[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair = i / 2, half = i % 2;
        products[pair][half] = load_columns<kMath>(embeddings[pair][0] + half * 8 * kSlice) *
                               load_columns<kMath>(embeddings[pair][1] + half * 8 * kSlice);
        inputs[pair][half] = products[pair][half] * load_columns<kMath>(awareness[pair]);
      }
      if (kAllUnits || step.pass + sharer == 0) {
        const int whole_slice = kOneSlice ? 0 : step.slice + slice;
        if (problem.seed) {
          add_scores<true>(products, awareness, first_pair + number, whole_slice);
        } else {
          add_scores<false>(products, awareness, first_pair + number, whole_slice);
        }
      }
      if constexpr (kMath == Math::kCores) {
        add_core_product(sums, inputs, weights, place);
      } else {
        add_tensor_product<kMath>(
            sums, inputs, [&](int n) { return kOneSlice ? held[n] : weight_columns(weights, n); });
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) embeddings[i / 2][i % 2] += stride * field_size;
#pragma unroll
      for (const T*& row : awareness) row += stride * pair_size;
      weights += stride * pass_units * kSlice;
    }
  }

  IOFM_DEVICE Columns weight_columns(const T* weights, int n) const {
    return load_columns<kMath>(weights + 8 * n * kSlice + 4 * place.lane);
  }

  // Adds the other sharers' `count` numbers to those of the first.
  template <int kCount, typename NumberAt>
  IOFM_DEVICE void hand_over(NumberAt number_at) {
    Number* const exchange = shared_at<Number>(plan.exchange);
    const unsigned stride = plan.pair_warps * kWarp;
    if (sharer > 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) exchange[i * kForwardThreads + threadIdx.x] = number_at(i);
    }
    __syncthreads();  // the others' shares have been written
#pragma unroll 1
    for (unsigned at = threadIdx.x + stride; sharer == 0 && at < blockDim.x; at += stride) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) number_at(i) += exchange[i * kForwardThreads + at];
    }
  }

  // z += h relu(W X + b) over the warp's units. Negated, the ReLU's bit is the sign bit.
  IOFM_DEVICE void activate(int number, int first_unit) {
#pragma unroll
    for (int first = 0; first < kTiles; first += 4) {
      uint32_t bits[2][2] = {};  // [pair][e]: one byte of the word each
#pragma unroll
      for (int n = (kTiles < 4 ? kTiles : first + 4) - 1; n >= first; --n) {
        const Quad<Number> unit = units[first_unit / 2 + 4 * n + place.member];
#pragma unroll
        for (int i = 7; i >= 0; --i) {
          const int pair = i / 4, half = i / 2 % 2, e = i % 2;
          const Number negated = unit.at[e] - sums[pair][n][2 * half + e];
          bits[pair][e] = push_sign(bits[pair][e], negated);
          logits[2 * pair + half] += negative_part(negated) * unit.at[2 + e];
        }
      }
      const int word = first_unit / kWordUnits + first / 4;
      if (arguments.state.bits && (kAllUnits || word < words)) {
        uint16_t* target = arguments.state.bits + saved_pairs() * uint32_t(words * kWarp) +
                           uint32_t(((first_pair + number) * words + word) * kWarp + place.lane);
        target[0] = uint16_t(bits[0][1] * 256 + bits[0][0]);
        if (number + 1 < pair_count) {
          target[words * kWarp] = uint16_t(bits[1][1] * 256 + bits[1][0]);
        }
      }
    }
  }

  // Each lane takes one of the warp's 2 x 16 (pair, sample) into its softmax.
  IOFM_DEVICE void end_round(int number) {
    Number z = sum_over_four(logits, place.member);
    Number s = sum_over_four(scores, place.member);
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = 0;
    if (!kAllUnits && sharers > 1) hand_over<1>([own = &z](int) -> Number& { return *own; });
    number += place.member / 2;
    if (sharer > 0 || number >= pair_count) return;
    const int sample = place.group + 8 * (place.member % 2);
    const Couple<uint8_t> fields = pair_fields[number];
    const int row = min(rows[fields.at[0] * kTile + sample], rows[fields.at[1] * kTile + sample]);
    z = row >= 0 ? z * arguments.inverse_temperature : row == kAbsent ? -INFINITY : NAN;
    s = row >= 0 ? s * arguments.keep_scale : 0;
    Softmax<Number> own = softmax();
    own.add({z, 1, s, 0});
    softmax() = own;
    const uint32_t at = (first_pair + number) * kTile + sample;
    const State<Number>& state = arguments.state;
    if (kMayRescore && state.logits) (state.logits + saved_pairs() * kTile)[at] = z;
    if (state.pairs) (state.pairs + saved_pairs() * kTile)[at] = {{z, s}};
  }

  IOFM_DEVICE void take_round(const Step& step, int number, const Columns (&held)[kTiles]) {
    const int first_unit = kAllUnits ? 0 : step.pass * pass_units + sharer * kUnits;
    const bool busy = kOneSlice || (number < pair_count && first_unit < problem.hidden);
    if (kOneSlice || step.slice == 0) clear_sums();
    if (busy) multiply(step, number, held);
    if (!kOneSlice && step.slice + plan.step_slices < slices) return;
    if (kAllUnits && sharers > 1) {
      hand_over<8 * kTiles + 4>(
          [&](int i) -> Number& { return i < 4 ? scores[i] : sum_at(i - 4); });
    }
#pragma unroll
    for (Number& logit : logits) logit = kAllUnits || step.pass == 0 ? 0 : logit;
    if (busy && !(kAllUnits && sharer > 0)) activate(number, first_unit);
    if (kAllUnits || step.pass + 1 == passes) end_round(number);
  }

  IOFM_DEVICE void compute(const Step& step) {
    this->apply_values(step);
    Columns held[kTiles];
#pragma unroll
    for (int n = 0; kOneSlice && n < kTiles; ++n) {
      held[n] = weight_columns(staged(plan.weights, kUnits, step), n);
    }
    int number = step.pair + 2 * pair_warp;
    if constexpr (kAllUnits) {
      // Sharers meet at a barrier, so they take their step's one round even without a pair.
      const int stop = min(step.pair + plan.step_pairs, sharers > 1 ? number + 1 : pair_count);
#pragma unroll 1
      for (; number < stop; number += 2 * plan.pair_warps) take_round(step, number, held);
    } else {
      take_round(step, number, held);
    }
  }

 public:
  IOFM_DEVICE explicit ForwardBlock(const ForwardArguments<Number>& all) : Base(all) {}

  IOFM_DEVICE void run() {
    this->fill_tables();
    softmax() = {};
    Step step{-1, 0, 0, 0}, next{};  // the first turn only starts copies
#pragma unroll 1
    for (; step.pair < pair_count; step = next, next = this->after(next)) {
      ptx::wait_for_copies();
      __syncthreads();  // this step's rows have arrived, and the last step's are free
      if (next.pair < pair_count) this->start_copies(next);
      if (step.pair >= 0) compute(step);
    }

    auto* const parts = shared_at<Softmax<Number>>(plan.softmax);
    const Softmax<Number> own = softmax();
    __syncwarp();  // the lanes change places, into the order of their samples
    parts[place.warp * kWarp + 8 * place.member + place.group] = own;
    __syncthreads();  // every thread's softmax is complete
    const auto whole = Softmax<Number>::merged(parts, 2 * plan.pair_warps);
    if (plan.splits == 1) {
      finish_tile<T>(arguments, tile, whole);
    } else if (threadIdx.x < kTile) {
      arguments.splits[(tile * plan.splits + blockIdx.y) * kTile + threadIdx.x] = whole;
    }
  }
};

// The grid is (tiles, splits).
template <typename T, Math kMath, int kUnits, bool kOneSlice>
__global__ void __launch_bounds__(kForwardThreads,
                                  resident_threads(kMath, kUnits) / kForwardThreads)
    forward_kernel(const __grid_constant__ ForwardArguments<Sum<T>> arguments) {
  if constexpr (kIsBuilt<T, kMath>) ForwardBlock<T, kMath, kUnits, kOneSlice>(arguments).run();
}

}  // namespace iofm::cuda
