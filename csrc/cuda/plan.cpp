#include "cuda/plan.h"

#include <algorithm>
#include <initializer_list>
#include <stdexcept>

namespace iofm::cuda {
namespace {

constexpr int kMostBlockPairs = 1024;  // bounds forward's table of each pair's fields
constexpr int kMostSplits = 32;
constexpr int kStepSlices = 8;         // that a warp multiplies between barriers, on narrow shapes
constexpr int kReservedShared = 1024;  // what the driver keeps of shared memory, for each block

int element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

int sum_bytes(DType dtype) { return std::max(4, element_bytes(dtype)); }

// `widths` are the warp_units that tensor-core kernels are built for; the others have 32.
Plan start_plan(const Problem& problem, const Device& device, bool allow_tf32,
                std::initializer_list<int> widths) {
  Plan plan{};
  plan.warp_units = 32;
  if (device.tensor_cores && problem.dtype != DType::kFloat64) {
    plan.math = allow_tf32 && problem.dtype == DType::kFloat32 ? Math::kTf32 : Math::kTensor;
    plan.warp_units = *std::lower_bound(widths.begin(), widths.end() - 1, problem.hidden);
  }
  plan.slices = ceil_div(problem.embed, kSlice);
  plan.words = ceil_div(problem.hidden, kWordUnits);
  plan.tiles = ceil_div(problem.batch, kTile);
  return plan;
}

// Appends a region to the block's shared memory.
int reserve(Plan& plan, int bytes) {
  const int offset = plan.shared_bytes;
  plan.shared_bytes += ceil_div(bytes, 128) * 128;
  return offset;
}

// The blocks that the whole card runs at once.
int resident_blocks(const Plan& plan, const Device& device) {
  const int by_registers = resident_threads(plan.math, plan.warp_units) / (plan.warps * kWarp);
  const int by_memory =
      (device.shared_bytes + kReservedShared) / (plan.shared_bytes + kReservedShared);
  return device.multiprocessors * std::min(by_registers, by_memory);
}

// With `staying`, the embeddings have room for all their slices, and are copied once.
void lay_out_forward(ForwardPlan& plan, const Problem& problem, bool staying) {
  const int number = sum_bytes(problem.dtype), threads = plan.warps * kWarp;
  const auto buffer = [&](int rows, bool copied_once) {
    const int slice_bytes = rows * kSlice * element_bytes(problem.dtype);
    const int stride = copied_once ? 0 : plan.step_slices * slice_bytes;
    return ForwardPlan::Buffer{reserve(plan, copied_once ? plan.slices * slice_bytes : 2 * stride),
                               stride};
  };
  const bool shares_slices = plan.sharers > 1 && holds_all_units(plan.math, plan.warp_units);
  plan.pair_slots = std::min(plan.step_pairs, problem.pairs);
  plan.all_fields = staying || problem.fields <= 2 * plan.pair_slots;
  plan.field_slots = plan.all_fields ? problem.fields : 2 * plan.pair_slots;
  plan.shared_bytes = 0;
  reserve(plan, problem.fields * kTile * 4);  // each slot's row of the embeddings
  plan.pair_fields = reserve(plan, std::min(problem.pairs, kMostBlockPairs) * 2);
  plan.units = reserve(plan, plan.passes * plan.pass_units * 2 * number);
  plan.exchange =
      reserve(plan, (shares_slices ? plan.warp_units + 4 : 1) * kForwardThreads * number);
  plan.softmax = reserve(plan, threads * 4 * number);
  plan.embeddings = buffer(plan.field_slots * kTile, staying);
  plan.weights = buffer(plan.pass_units, plan.step_slices == plan.slices && plan.passes == 1);
  plan.awareness = buffer(2 * plan.pair_slots, false);
}

// Picks the longest step that fits in shared memory, if any does. Embeddings stay if they can.
bool fit_forward(ForwardPlan& plan, const Problem& problem, const Device& device) {
  const auto fits = [&](int step_rounds, int step_slices, bool staying) {
    plan.step_pairs = step_rounds * 2 * plan.pair_warps;
    plan.step_slices = std::min(step_slices, plan.slices);
    lay_out_forward(plan, problem, staying);
    return plan.shared_bytes <= device.shared_bytes;
  };
  const bool many_rounds = holds_all_units(plan.math, plan.warp_units) && plan.sharers == 1;
  const int rounds = many_rounds ? std::max(kStepSlices / plan.slices, 1) : 1;
  return fits(rounds, plan.slices, true) || fits(1, 8, true) || fits(1, 4, true) ||
         fits(1, 8, false) || fits(1, 4, false) || fits(1, 2, false) || fits(1, 1, false);
}

// Splits the pairs so that the last block ends soonest, and returns when, in rough steps.
int64_t split_forward(ForwardPlan& plan, const Problem& problem, const Device& device) {
  constexpr int kBlockCost = 4, kMergeCost = 8;
  const int round_pairs = 2 * plan.pair_warps, rounds = ceil_div(problem.pairs, round_pairs);
  const int blocks = resident_blocks(plan, device);
  const int round_cost =
      holds_all_units(plan.math, plan.warp_units)
          ? ceil_div(plan.step_slices, plan.sharers) * ceil_div(plan.slices, plan.step_slices) +
                (plan.sharers > 1)
          : plan.passes * plan.slices;
  int64_t best = INT64_MAX;
  for (int splits = ceil_div(problem.pairs, kMostBlockPairs);
       splits <= std::min(rounds, kMostSplits); ++splits) {
    const int block_rounds = ceil_div(rounds, splits);
    const int64_t waves = ceil_div(plan.tiles * splits, blocks);
    const int64_t cost =
        waves * (block_rounds * round_cost + kBlockCost) + (splits > 1 ? kMergeCost : 0);
    if (cost < best) {
      best = cost;
      plan.block_pairs = block_rounds * round_pairs;
    }
  }
  plan.splits = ceil_div(problem.pairs, plan.block_pairs);
  return best;
}

// Returns whether the block's shared memory fits.
bool lay_out_backward(BackwardPlan& plan, const Problem& problem, const Device& device,
                      bool fields_in_shared) {
  // The pairs of one step must share no field, which holds for up to m / 2 (schedule.cuh).
  const int most_warps = resident_threads(plan.math, plan.warp_units) / kWarp;
  plan.warps = 1;
  while (2 * plan.warps <= std::min(most_warps, problem.fields / 2)) plan.warps *= 2;

  const int number = sum_bytes(problem.dtype);
  const int weight_bytes =
      plan.math == Math::kCores ? number : 2 * bfloat16_parts(problem.dtype, plan.math);
  reserve(plan, std::max(plan.warp_units * kSlice * std::max(weight_bytes, number),
                         plan.warps * kWordUnits * number));
  plan.fields = fields_in_shared ? reserve(plan, 2 * problem.fields * kTile * kSlice * number) : -1;
  return plan.shared_bytes <= device.shared_bytes;
}

}  // namespace

ForwardPlan plan_forward(const Problem& problem, const Device& device, bool allow_tf32) {
  ForwardPlan plan{start_plan(problem, device, allow_tf32, {16, 32, 64})}, best{};
  const int chunks = ceil_div(problem.hidden, plan.warp_units);
  const bool all_units = holds_all_units(plan.math, plan.warp_units);
  plan.one_slice = all_units && plan.slices == 1;
  int64_t best_cost = INT64_MAX;
  for (plan.warps = kForwardThreads / kWarp; plan.warps > 0; plan.warps /= 2) {
    const int most_sharers = std::min({4, all_units ? plan.slices : chunks, plan.warps});
    for (plan.sharers = 1; plan.sharers <= most_sharers; plan.sharers *= 2) {
      plan.pair_warps = plan.warps / plan.sharers;
      plan.pass_units = (all_units ? 1 : plan.sharers) * plan.warp_units;
      plan.passes = ceil_div(problem.hidden, plan.pass_units);
      if (!fit_forward(plan, problem, device)) continue;
      const int64_t cost = split_forward(plan, problem, device);
      if (cost < best_cost) {
        best_cost = cost;
        best = plan;
      }
    }
    if (best.warps > 0) return best;
  }
  throw std::runtime_error("this GPU has too little shared memory for the interaction");
}

BackwardPlan plan_backward(const Problem& problem, const Device& device, bool allow_tf32) {
  constexpr int kFewestSteps = 4;  // of a block; a shorter one is mostly setting up
  // Of dI and dO, for each multiprocessor. Past it, halving them is worth a second launch.
  constexpr int kMostPartialBytes = 64 * 1024;
  BackwardPlan plan{start_plan(problem, device, allow_tf32, {16, 32, 64, 256})};
  if (!lay_out_backward(plan, problem, device, true)) {
    plan = {start_plan(problem, device, allow_tf32, {32, 256})};
    lay_out_backward(plan, problem, device, false);
  }
  plan.passes = ceil_div(problem.hidden, plan.warp_units);

  const int blocks = std::max(1, resident_blocks(plan, device) / plan.slices);  // for each slice
  plan.groups = int(ceil_div(plan.tiles, ceil_div(plan.tiles, blocks)));
  const int steps = ceil_div(problem.pairs, plan.warps);
  const int splits =
      std::max(1, std::min({blocks / plan.groups, steps / kFewestSteps, kMostSplits}));
  const int64_t partial_bytes = int64_t(plan.groups) * problem.pairs * problem.embed * 8;
  const bool too_many = partial_bytes > int64_t(device.multiprocessors) * kMostPartialBytes;
  plan.turns = too_many && rescores(problem) && splits == 1 ? 2 : 1;
  plan.block_pairs = ceil_div(steps, splits * plan.turns) * plan.warps;
  plan.splits = ceil_div(problem.pairs, plan.block_pairs * plan.turns);
  return plan;
}

}  // namespace iofm::cuda
