// A forward block's share of the problem, and how its rows reach shared memory.
//
// The block works in steps. While one computes, the next one's rows are copied: embeddings, W, and
// I and O. Embeddings and W that fit there whole stay, and are copied only once.
#pragma once

#include "cuda/forward_finish.cuh"
#include "cuda/staging.cuh"

namespace iofm::cuda {

struct Step {
  int pair, pass, slice;  // the first pair within the block, and the first slice
  int buffer;
};

template <typename T, Math kMath, int kUnits, bool kOneSlice>
struct ForwardRows {
  using Number = Sum<T>;
  // The narrow kernels run only where one warp holds every unit; knowing that saves registers.
  static constexpr bool kAllUnits = holds_all_units(kMath, kUnits);

  const ForwardArguments<Number>& arguments;
  const Problem& problem = arguments.problem;
  const ForwardPlan& plan = arguments.plan;
  const int64_t tile = blockIdx.x;
  const int slices = kOneSlice ? 1 : plan.slices, passes = kAllUnits ? 1 : plan.passes;
  const int pass_units = kAllUnits ? kUnits : plan.pass_units;
  const int first_pair = blockIdx.y * plan.block_pairs;
  const int pair_count = min(plan.block_pairs, problem.pairs - first_pair);

  int* const rows = shared_at<int>(0);  // [m][16], from find_row
  Couple<uint8_t>* const pair_fields = shared_at<Couple<uint8_t>>(plan.pair_fields);
  Quad<Number>* const units = shared_at<Quad<Number>>(plan.units);  // -b, -b, -h, -h of two units

  IOFM_DEVICE explicit ForwardRows(const ForwardArguments<Number>& all) : arguments(all) {}

  IOFM_DEVICE void fill_tables() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < problem.fields * kTile; i += blockDim.x) {
      rows[i] = find_row<T>(problem, tile, i % kTile, i / kTile);
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < pair_count; i += blockDim.x) {
      int first = 0;  // by bisection: the last field whose pairs start no later than this one
#pragma unroll 1
      for (int reach = 128; reach > 0; reach /= 2) {
        const int field = min(first + reach, problem.fields - 2);
        if (pair_number(problem.fields, field, field + 1) <= first_pair + i) first = field;
      }
      const int second = first_pair + i - pair_number(problem.fields, first, 0);
      pair_fields[i] = {{uint8_t(first), uint8_t(second)}};
    }
#pragma unroll 1
    for (int unit = threadIdx.x; unit < passes * pass_units; unit += blockDim.x) {
      const bool exists = unit < problem.hidden;
      // 0 - b is never -0, so that -b - W X has its sign set only where the unit is on.
      units[unit / 2].at[unit % 2] = exists ? 0 - widen(read<T>(problem.bias, unit)) : 0;
      units[unit / 2].at[2 + unit % 2] = exists ? -widen(read<T>(problem.projection, unit)) : 0;
    }
  }

  IOFM_DEVICE Step after(const Step& step) const {
    const int slice = step.slice + plan.step_slices, buffer = step.buffer ^ 1;
    if (!kOneSlice && slice < slices) return {step.pair, step.pass, slice, buffer};
    if (!kAllUnits && step.pass + 1 < passes) return {step.pair, step.pass + 1, 0, buffer};
    return {step.pair + plan.step_pairs, 0, 0, buffer};
  }

  IOFM_DEVICE int slice_count(const Step& step) const {
    return kOneSlice ? 1 : min(plan.step_slices, slices - step.slice);
  }

  // The step's pair number `slot`, within the block. Spare slots repeat the last pair.
  IOFM_DEVICE int pair_in(const Step& step, int slot) const {
    return min(step.pair + slot, pair_count - 1);
  }

  IOFM_DEVICE int field_in(const Step& step, int slot) const {
    return plan.all_fields ? slot : pair_fields[pair_in(step, slot / 2)].at[slot % 2];
  }

  // The step's first slice of a buffer that has `height` rows.
  IOFM_DEVICE T* staged(ForwardPlan::Buffer buffer, int height, const Step& step) const {
    if (buffer.stride != 0) return shared_at<T>(buffer.offset + step.buffer * buffer.stride);
    return shared_at<T>(buffer.offset) + (kOneSlice ? 0 : step.slice * height * kSlice);
  }

  // The slices that arrive in a buffer for this step.
  IOFM_DEVICE int arriving(ForwardPlan::Buffer buffer, const Step& step) const {
    return buffer.stride != 0 || step.pair + step.pass == 0 ? slice_count(step) : 0;
  }

  template <typename RowAt>
  IOFM_DEVICE void copy(ForwardPlan::Buffer buffer, int height, const Step& step,
                        RowAt row_at) const {
    if (const int count = arriving(buffer, step)) {
      stage_rows(staged(buffer, height, step), height, kOneSlice ? 0 : step.slice, count,
                 problem.embed, row_at);
    }
  }

  IOFM_DEVICE void start_copies(const Step& step) const {
    const int embed = problem.embed;
    copy(plan.embeddings, plan.field_slots * kTile, step, [&](unsigned i) {
      const int row = rows[field_in(step, i / kTile) * kTile + i % kTile];
      return row < 0 ? nullptr : first_row<T>(problem, tile) + int64_t(row) * embed;
    });
    copy(plan.weights, pass_units, step, [&](int i) {
      const int unit = step.pass * pass_units + i;
      return unit < problem.hidden ? static_cast<const T*>(problem.weight) + unit * embed : nullptr;
    });
    copy(plan.awareness, 2 * plan.pair_slots, step, [&](unsigned i) {
      const void* array = i % 2 ? problem.output_aware : problem.input_aware;
      return static_cast<const T*>(array) + (first_pair + pair_in(step, i / 2)) * embed;
    });
  }

  IOFM_DEVICE void apply_values(const Step& step) const {
    const int count = arriving(plan.embeddings, step), height = plan.field_slots * kTile;
    if (!problem.values || count == 0) return;
    scale_rows(staged(plan.embeddings, height, step), height, count, [&](unsigned i) {
      const int field = field_in(step, i / kTile), sample = i % kTile;
      if (rows[field * kTile + sample] < 0) return Number(1);
      return slot_value<T>(problem, tile, sample, field);
    });
    __syncthreads();
  }
};

}  // namespace iofm::cuda
