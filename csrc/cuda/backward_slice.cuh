// A backward block's share of the problem, and how its lanes reach global memory. The gradient of
// b is here too, because it needs no matrix product. backward.cuh has the formulas.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/reduce.cuh"

namespace iofm::cuda {

constexpr int kFieldQuads = 4 * kWarp;  // a field of a tile: [embedding, gradient][half][lane]

template <typename Number>
struct BackwardArguments {
  Problem problem;
  BackwardPlan plan;
  State<Number> state;
  const void* grad_scores;
  // Of dI and dO [groups / turns, l, k]; dW [splits groups, t, k]; db [splits groups, t];
  // dh [splits groups (slices + 1), t]; and de [splits, B, m, k] if there are several splits.
  ReduceArguments<Number> partials;
  Quad<Number>* fields;  // each block's embeddings and gradients, if not in shared memory
  Number inverse_temperature, keep_scale;
  int turn;
};

template <typename Number>
struct Slot {
  int row;
  Number value;
};

template <typename T, bool kRescores>
struct BackwardSlice {
  using Number = Sum<T>;

  const BackwardArguments<Number>& arguments;
  const Problem& problem = arguments.problem;
  const BackwardPlan& plan = arguments.plan;
  const Place place;
  const uint32_t embed = problem.embed;
  const uint32_t column = blockIdx.x * kSlice + 2 * place.group;  // the first of the lane's two
  const int part = blockIdx.z * plan.groups + blockIdx.y;
  const bool takes_turns = kRescores && plan.turns > 1;
  const bool second_turn = kRescores && arguments.turn > 0;  // adds to what the first one wrote
  const int first_pair =
      (takes_turns ? (blockIdx.y + arguments.turn) % 2 : blockIdx.z) * plan.block_pairs;
  const int last_pair = min(first_pair + plan.block_pairs, problem.pairs);

  IOFM_DEVICE explicit BackwardSlice(const BackwardArguments<Number>& all) : arguments(all) {}

  IOFM_DEVICE Number* partials(Gradient gradient, int64_t index) const {
    return arguments.partials.of[gradient].parts + index * arguments.partials.of[gradient].size;
  }

  // The lane's sample (or unit) number i = 2 * half + e of a patch.
  IOFM_DEVICE int patch_row(int i) const { return i / 2 * 8 + 2 * place.member + i % 2; }

  template <typename Index>
  IOFM_DEVICE Couple<T> read_columns(const void* array, Index start, bool exists = true) const {
    const T* columns = static_cast<const T*>(array) + (start + column);
    return {{exists && column < embed ? read<T>(columns, 0) : T{},
             exists && column + 1 < embed ? read<T>(columns, 1) : T{}}};
  }

  template <typename Element>
  IOFM_DEVICE void write_columns(Element* row, Number first, Number second) const {
    const Couple<Element> couple = {{narrow<Element>(first), narrow<Element>(second)}};
    if (column >= embed) return;
    if (problem.embed % 2 == 0) {
      *reinterpret_cast<Couple<Element>*>(row + column) = couple;
    } else {
      row[column] = couple.at[0];
      if (column + 1 < embed) row[column + 1] = couple.at[1];
    }
  }

  IOFM_DEVICE Number grad_score(int64_t sample) const {
    return sample < problem.batch ? widen(read<T>(arguments.grad_scores, sample)) : 0;
  }

  // Each lane looks up one sample's row and value; the patches get theirs by shuffle.
  IOFM_DEVICE Slot<Number> find_slot(int64_t tile, int field) const {
    const int row = find_row<T>(problem, tile, place.lane % kTile, field);
    return {row, row < 0 ? 0 : slot_value<T>(problem, tile, place.lane % kTile, field)};
  }

  using BiasSums = Number[4][2];  // [n][e]: the lane's share of c, for one word

  // g is that of sample group + 8 half.
  template <int kWordSteps>
  IOFM_DEVICE static void add_bias_terms(BiasSums& sums, uint32_t bits, int half, Number g) {
#pragma unroll
    for (int unit = 0; unit < 4 * kWordSteps; ++unit) {
      if (bits >> relu_bit(unit / 2, half, unit % 2) & 1) sums[unit / 2][unit % 2] += g;
    }
  }

  template <int kWordSteps, int kBatch>  // a batch is of loads, which wait for L2
  IOFM_DEVICE void sum_saved_bias_terms(BiasSums& sums, int word) const {
#pragma unroll 1
    for (int64_t tile = blockIdx.y; tile < plan.tiles; tile += plan.groups) {
      const Number dy[2] = {grad_score(tile * kTile + place.group),
                            grad_score(tile * kTile + place.group + 8)};
      const Couple<Number>* saved = arguments.state.pairs + tile * problem.pairs * kTile;
      const uint16_t* words = arguments.state.bits + tile * problem.pairs * plan.words * kWarp;
#pragma unroll 1
      for (int first = first_pair + place.warp; first < last_pair; first += kBatch * plan.warps) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int pair = min(first + i * plan.warps, last_pair - 1);
          const uint32_t bits = __ldg(words + ((pair * plan.words + word) * kWarp + place.lane)) &
                                (first + i * plan.warps < last_pair ? 0xffffu : 0);
          const Couple<Number>* samples = saved + (pair * kTile + place.group);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const Number g = dy[half] * read<Number>(samples + 8 * half, 1);
            add_bias_terms<kWordSteps>(sums, bits, half, g);
          }
        }
      }
    }
  }

  // Writes db and the rest of dh.
  IOFM_DEVICE void store_bias_gradients(const BiasSums& sums, int word) const {
    Number* const exchange = shared_at<Number>(0);  // [warp][unit]
    __syncthreads();                                // its last readers are done
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Number sum = sum_over_groups(sums[i / 2][i % 2]);
      if (place.group == 0) exchange[place.warp * kWordUnits + patch_row(i)] = sum;
    }
    __syncthreads();
    const int unit = word * kWordUnits + place.lane;
    if (place.warp > 0 || unit >= problem.hidden) return;
    Number c = 0;
#pragma unroll 1
    for (int warp = 0; warp < plan.warps; ++warp) c += exchange[warp * kWordUnits + place.lane];
    c *= arguments.inverse_temperature;
    Number& bias = partials(kBias, part)[unit];
    Number& projection =
        partials(kProjection, int64_t(part) * (plan.slices + 1) + plan.slices)[unit];
    bias = widen(read<T>(problem.projection, unit)) * c + (second_turn ? bias : 0);
    projection = widen(read<T>(problem.bias, unit)) * c + (second_turn ? projection : 0);
  }
};

}  // namespace iofm::cuda
