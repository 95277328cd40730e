// How a problem is cut into blocks: plain arithmetic on the host, with no CUDA call.
//
// A tile is 16 samples, a slice is 16 columns of k, and a unit is one of the t rows of W.
#pragma once

#include <cstdint>

#include "dropout.h"  // IOFM_INLINE
#include "problem.h"

namespace iofm::cuda {

constexpr int kTile = 16;
constexpr int kSlice = 16;
constexpr int kWarp = 32;
constexpr int kWordUnits = 32;  // the units whose ReLU bits share one 16-bit word per lane
constexpr int kForwardThreads = 256;
constexpr int kReduceThreads = 256;

template <typename Integer>
IOFM_INLINE constexpr Integer ceil_div(Integer a, int64_t b) {
  return (a + Integer(b) - 1) / Integer(b);
}

// Where the matrix products run. kTensor keeps the dtype's accuracy; kTf32 is for float32 only.
enum class Math : int { kCores, kTensor, kTf32 };

// The bfloat16 numbers whose sum stands for one factor of backward's products.
IOFM_INLINE constexpr int bfloat16_parts(DType dtype, Math math) {
  return dtype == DType::kBFloat16 ? 1 : dtype == DType::kFloat32 && math == Math::kTensor ? 3 : 2;
}

// The threads of a kernel that a multiprocessor's registers hold: 512 at 128 registers each.
IOFM_INLINE constexpr int resident_threads(Math math, int warp_units) {
  return math != Math::kCores && warp_units <= 32 ? 512 : 256;
}

// Whether a forward kernel is only run where one warp holds every unit.
IOFM_INLINE constexpr bool holds_all_units(Math math, int warp_units) {
  return math != Math::kCores && warp_units <= kWordUnits;
}

// Whether forward saves z alone, and backward computes s again. That takes a block which sees every
// column and unit, and products which were not rounded to 16 bits.
constexpr bool rescores(const Problem& problem) {
  return problem.dtype == DType::kFloat32 && problem.embed <= kSlice &&
         problem.hidden <= kWordUnits;
}

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that a block may ask for
  bool tensor_cores;
};

// What both passes have in common.
struct Plan {
  Math math;
  int warp_units;  // the units that a warp holds in registers; a template argument
  int passes;      // over the units
  int warps;
  int splits;  // blocks that share one tile's pairs, so that a small batch fills the card
  int slices;
  int words;  // of ReLU bits, for each lane and pair
  int shared_bytes;
  int64_t tiles;
};

struct ForwardPlan : Plan {
  bool one_slice;   // and one warp holds every unit, so W stays in registers; a template argument
  int pair_warps;   // warps side by side on two pairs each
  int sharers;      // warps on the same two pairs
  int block_pairs;  // of one split
  int step_pairs;   // copied to shared memory at a time: whole rounds
  int step_slices;  // likewise
  bool all_fields;  // a step copies each field once, rather than two for each pair
  int field_slots;
  int pair_slots;
  int pass_units;

  // Byte offsets into shared memory. The last three are double buffers whose halves lie `stride`
  // apart; that is 0 for what is copied only once.
  int pair_fields, units, exchange, softmax;
  struct Buffer {
    int offset, stride;
  } embeddings, weights, awareness;
};

struct BackwardPlan : Plan {
  int groups;       // a block takes every groups-th tile
  int block_pairs;  // of one split; a multiple of `warps`

  // Launches, 1 or 2. With 2, neighbouring groups share their partials of dI and dO: they take
  // opposite halves of the pairs, and swap for the second launch.
  int turns;

  // Shared memory starts with h W, whose place the warps' sums take after a pass. This is the byte
  // offset of a tile's embeddings and their gradients, or -1 if they must live in global memory.
  int fields;
};

ForwardPlan plan_forward(const Problem& problem, const Device& device, bool allow_tf32);
BackwardPlan plan_backward(const Problem& problem, const Device& device, bool allow_tf32);

}  // namespace iofm::cuda
