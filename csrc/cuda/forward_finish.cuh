// The end of a tile's forward pass, once its softmax is complete.
#pragma once

#include "cuda/batch.cuh"

namespace iofm::cuda {

template <typename Number>
struct ForwardArguments {
  Problem problem;
  ForwardPlan plan;
  Outputs outputs;
  State<Number> state;      // `pairs` is scratch if a and s are wanted and it is not saved
  Softmax<Number>* splits;  // [tiles, splits, 16], when there are several
  Number inverse_temperature, keep_scale;
};

// Writes y, and turns the tile's saved z and s into a and a (s - y). Thread i works on sample
// i % 16.
template <typename T, typename Number = Sum<T>>
IOFM_DEVICE void finish_tile(const ForwardArguments<Number>& arguments, int64_t tile,
                             const Softmax<Number>& softmax) {
  const Outputs& outputs = arguments.outputs;
  const int pairs = arguments.problem.pairs, local = threadIdx.x % kTile;
  const int64_t sample = tile * kTile + local;
  const bool exists = sample < arguments.problem.batch;
  if (threadIdx.x < kTile && exists) {
    static_cast<T*>(outputs.scores)[sample] = narrow<T>(softmax.centre);
    if (Number* masses = static_cast<Number*>(outputs.masses)) {
      masses[sample] = softmax.peak;
      masses[arguments.problem.batch + sample] = softmax.mass;
    }
  }
  if (threadIdx.x < kTile && arguments.state.softmaxes) arguments.state.softmaxes[sample] = softmax;
  if (!arguments.state.pairs) return;

  constexpr int kBatch = sizeof(Number) == 4 ? 6 : 1;  // of loads, because each waits for L2
  Couple<Number>* column = arguments.state.pairs + tile * pairs * kTile + local;
  const Number inverse = 1 / softmax.divisor();
  const int ways = blockDim.x / kTile;
#pragma unroll 1
  for (int first = threadIdx.x / kTile; first < pairs; first += kBatch * ways) {
    Couple<Number> loaded[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * ways < pairs) loaded[i] = column[(first + i * ways) * kTile];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = first + i * ways;
      if (pair >= pairs) break;
      const Couple<Number> attended = softmax.attend(loaded[i].at[0], loaded[i].at[1], inverse);
      column[pair * kTile] = attended;
      if (outputs.attention && exists) {
        static_cast<Number*>(outputs.attention)[sample * pairs + pair] = attended.at[0];
        static_cast<Number*>(outputs.pair_scores)[sample * pairs + pair] = loaded[i].at[1];
      }
    }
  }
}

// Follows forward_kernel when several blocks shared each tile's pairs. One block for each tile.
template <typename T>
__global__ void __launch_bounds__(kForwardThreads)
    merge_kernel(const __grid_constant__ ForwardArguments<Sum<T>> arguments) {
  const int64_t tile = blockIdx.x;
  const int splits = arguments.plan.splits;
  const auto softmax = Softmax<Sum<T>>::merged(arguments.splits + tile * splits * kTile, splits);
  finish_tile<T>(arguments, tile, softmax);
}

}  // namespace iofm::cuda
