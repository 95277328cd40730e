// Adds up the blocks' partial gradients in a fixed order. With no atomics, results repeat bit for
// bit.
#pragma once

#include "cuda/numbers.cuh"

namespace iofm::cuda {

template <typename Number>
struct Partials {
  Number* parts;  // [count, size]
  void* total;    // [size], in the problem's dtype
  int count, size;

  // A block is `ways` threads deep and kReduceThreads / ways wide.
  int ways, first_block;
};

enum Gradient { kProjection, kBias, kWeight, kInputAware, kOutputAware, kEmbeddings, kGradients };

template <typename Number>
struct ReduceArguments {
  Partials<Number> of[kGradients];
};

template <typename T>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_kernel(const __grid_constant__ ReduceArguments<Sum<T>> arguments) {
  using Number = Sum<T>;
  int gradient = kGradients - 1;
  while (int(blockIdx.x) < arguments.of[gradient].first_block) --gradient;
  const Partials<Number>& partials = arguments.of[gradient];
  const int width = kReduceThreads / partials.ways, way = threadIdx.x / width;
  const int element = (blockIdx.x - partials.first_block) * width + threadIdx.x % width;

  Number sum = 0;
  if (element < partials.size) {
#pragma unroll 16
    for (int part = way; part < partials.count; part += partials.ways) {
      sum += read<Number>(partials.parts, int64_t(part) * partials.size + element);
    }
  }
  Number* exchange = shared_at<Number>(0);
  exchange[threadIdx.x] = sum;
  __syncthreads();
  if (way > 0 || element >= partials.size) return;
  for (int i = threadIdx.x + width; i < kReduceThreads; i += width) sum += exchange[i];
  static_cast<T*>(partials.total)[element] = narrow<T>(sum);
}

}  // namespace iofm::cuda
