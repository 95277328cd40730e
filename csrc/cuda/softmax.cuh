// The online softmax with a scalar value, and the end of a tile's forward pass.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/batch.cuh"

namespace iofm::cuda {

IOFM_DEVICE float exponential(float x) { return expf(x); }
IOFM_DEVICE double exponential(double x) { return exp(x); }

// Over some of a sample's pairs. A dead pair has z = -infinity and s = 0.
template <typename Number>
struct Softmax {
  Number peak = sizeof(Number) == 8 ? -DBL_MAX : -FLT_MAX;  // finite, so z - peak is not NaN
  Number total = 0;                                         // of exp(z - peak)
  Number weighted = 0;                                      // of exp(z - peak) s

  IOFM_DEVICE void add(const Softmax& other) {
    const Number rise = other.peak - peak;
    const bool higher = rise > 0;
    const Number decay = exponential(higher ? -rise : rise);
    total = higher ? total * decay + other.total : total + other.total * decay;
    weighted = higher ? weighted * decay + other.weighted : weighted + other.weighted * decay;
    peak = higher ? other.peak : peak;
  }

  // parts is [count][16 samples].
  IOFM_DEVICE static Softmax merged(const Softmax* parts, int count) {
    Softmax whole;
#pragma unroll 2
    for (int i = 0; i < count; ++i) whole.add(parts[i * kTile + threadIdx.x % kTile]);
    return whole;
  }
};

template <typename Number>
struct ForwardArguments {
  Problem problem;
  ForwardPlan plan;
  Outputs outputs;
  State<Number> state;      // `pairs` alone when only a and s are wanted; else both or neither
  Softmax<Number>* splits;  // [tiles, splits, 16], when there are several
  Number inverse_temperature, keep_scale;
};

// Calls visit(pair, z, s) for this thread's share of its sample's pairs. Loads go in batches,
// because each waits for L2.
template <typename Number, typename Visit>
IOFM_DEVICE void visit_pairs(const Couple<Number>* column, int pairs, Visit visit) {
  constexpr int kBatch = sizeof(Number) == 4 ? 6 : 1;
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
      if (first + i * ways < pairs) visit(first + i * ways, loaded[i].at[0], loaded[i].at[1]);
    }
  }
}

// Writes y, and turns the tile's saved z and s into a and a (s - y). Thread i works on sample
// i % 16. `exchange` is one number of shared memory for each thread.
template <typename T, typename Number = Sum<T>>
IOFM_DEVICE void finish_tile(const ForwardArguments<Number>& arguments, int64_t tile,
                             const Softmax<Number>& softmax, Number* exchange) {
  const Outputs& outputs = arguments.outputs;
  const int pairs = arguments.problem.pairs, local = threadIdx.x % kTile;
  const int64_t sample = tile * kTile + local;
  const bool exists = sample < arguments.problem.batch;
  const Number inverse = softmax.total == 0 ? 0 : 1 / softmax.total;
  const Number score = softmax.total == 0 ? 0 : softmax.weighted / softmax.total;
  if (threadIdx.x < kTile && exists) {
    static_cast<T*>(outputs.scores)[sample] = narrow<T>(score);
    if (Number* masses = static_cast<Number*>(outputs.masses)) {
      masses[sample] = softmax.peak;
      masses[arguments.problem.batch + sample] = softmax.total;
    }
  }
  if (!arguments.state.pairs) return;

  Couple<Number>* column = arguments.state.pairs + tile * pairs * kTile + local;
  const auto attention = [&](Number z) { return exponential(z - softmax.peak) * inverse; };

  // a (s - y) must add up to 0, or y's rounding would leak into every gradient of the attention.
  Number residue = 0;
  visit_pairs(column, pairs,
              [&](int, Number z, Number s) { residue += attention(z) * (s - score); });
  exchange[threadIdx.x] = residue;
  __syncthreads();
  residue = 0;
#pragma unroll 4
  for (unsigned i = local; i < blockDim.x; i += kTile) residue += exchange[i];

  visit_pairs(column, pairs, [&](int pair, Number z, Number s) {
    const Number a = attention(z);
    column[pair * kTile] = {{a, a * (s - score - residue)}};
    if (outputs.attention && exists) {
      static_cast<Number*>(outputs.attention)[sample * pairs + pair] = a;
      static_cast<Number*>(outputs.pair_scores)[sample * pairs + pair] = s;
    }
  });
}

// Follows forward_kernel when several blocks shared each tile's pairs. One block for each tile.
template <typename T>
__global__ void __launch_bounds__(kForwardThreads)
    merge_kernel(const __grid_constant__ ForwardArguments<Sum<T>> arguments) {
  const int64_t tile = blockIdx.x;
  const int splits = arguments.plan.splits;
  const auto softmax = Softmax<Sum<T>>::merged(arguments.splits + tile * splits * kTile, splits);
  finish_tile<T>(arguments, tile, softmax, shared_at<Sum<T>>(0));
}

}  // namespace iofm::cuda
