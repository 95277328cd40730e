// Plans a call, gets its scratch memory and launches its kernels. Nothing here waits for the GPU.
#pragma once

#include <tuple>

#include "cuda/backward.cuh"
#include "cuda/forward.cuh"
#include "cuda/launch.h"

namespace iofm::cuda {

template <DType kType>
using Element = std::tuple_element_t<int(kType), std::tuple<float, double, BFloat16, Float16>>;

template <typename Arguments>
void launch(void (*kernel)(Arguments), dim3 grid, int threads, int shared_bytes, const Call& call,
            Arguments& arguments) {
  if (shared_bytes > 48 * 1024) {  // always the same limit, so that host threads cannot disagree
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               call.device.shared_bytes));
  }
  void* parameters[] = {&arguments};
  // CUDA 12.4 takes a `const T*`, from which no function type can be deduced.
  check(cudaLaunchKernel<void(Arguments)>(kernel, grid, dim3(threads), parameters, shared_bytes,
                                          call.stream));
}

// Points arrays into one allocation. `carve` is called twice, first to measure.
template <typename Carve>
void allocate_scratch(const Call& call, Carve carve) {
  char* memory = nullptr;
  int64_t used = 0;
  const auto take = [&](auto*& array, int64_t count) {
    if (memory) array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(memory + used);
    used += ceil_div(count * int64_t(sizeof(*array)), 128) * 128;
  };
  carve(take);
  if (used == 0) return;
  memory = static_cast<char*>(call.allocate(used));
  used = 0;
  carve(take);
}

// Calls run(math, units) with the plan's choices as compile-time constants. This is the list of
// template instances; kWidths must match plan.cpp.
template <typename T, int... kWidths, typename Run>
void dispatch(const Plan& plan, Run run) {
  const auto with_width = [&](auto math) {
    return (
        (plan.warp_units == kWidths && (run(math, std::integral_constant<int, kWidths>{}), 1)) ||
        ...);
  };
  if (plan.math == Math::kCores) {
    return run(std::integral_constant<Math, Math::kCores>{}, std::integral_constant<int, 32>{});
  }
  if constexpr (!std::is_same_v<T, double>) {
    if (plan.math == Math::kTensor && with_width(std::integral_constant<Math, Math::kTensor>{})) {
      return;
    }
  }
  if constexpr (std::is_same_v<T, float>) {
    if (plan.math == Math::kTf32 && with_width(std::integral_constant<Math, Math::kTf32>{})) return;
  }
  throw std::logic_error("no kernel was built for this plan");
}

template <DType kType>
void forward(const Call& call, const Outputs& outputs) {
  using T = Element<kType>;
  using Number = Sum<T>;
  const Problem& problem = call.problem;
  const ForwardPlan plan = plan_forward(problem, call.device, call.allow_tf32);
  ForwardArguments<Number> arguments{problem, plan, outputs};
  arguments.state = State<Number>::in(outputs.state, plan.tiles, problem);
  arguments.inverse_temperature = Number(1 / problem.temperature);
  arguments.keep_scale = Number(problem.seed ? problem.keep_scale : 1);
  allocate_scratch(call, [&](auto take) {
    const int64_t samples = plan.tiles * kTile;
    if (plan.splits > 1) take(arguments.splits, samples * plan.splits);
    if (outputs.attention && !arguments.state.pairs) {
      take(arguments.state.pairs, samples * problem.pairs);
    }
  });

  dispatch<T, 16, 32, 64>(plan, [&](auto math, auto units) {
    constexpr Math kMath = decltype(math)::value;
    constexpr int kUnits = decltype(units)::value;
    launch(plan.one_slice ? &forward_kernel<T, kMath, kUnits, holds_all_units(kMath, kUnits)>
                          : &forward_kernel<T, kMath, kUnits, false>,
           dim3(unsigned(plan.tiles), plan.splits), plan.warps * kWarp, plan.shared_bytes, call,
           arguments);
  });
  if (plan.splits > 1) {
    launch(merge_kernel<T>, dim3(unsigned(plan.tiles)), kForwardThreads, 0, call, arguments);
  }
}

template <DType kType>
void backward(const Call& call, void* state, const void* grad_scores, const Gradients& gradients) {
  using T = Element<kType>;
  using Number = Sum<T>;
  const Problem& problem = call.problem;
  const BackwardPlan plan = plan_backward(problem, call.device, call.allow_tf32);
  BackwardArguments<Number> arguments{problem, plan};
  arguments.state = State<Number>::in(state, plan.tiles, problem);
  arguments.grad_scores = grad_scores;
  arguments.inverse_temperature = Number(1 / problem.temperature);
  arguments.keep_scale = Number(problem.seed ? problem.keep_scale : 1);

  const int parts = plan.groups * plan.splits, embed = problem.embed, hidden = problem.hidden;
  // Only a small batch is split, so its size fits.
  const int split_size = plan.splits > 1 ? int(problem.batch * problem.fields * embed) : 0;
  const int sharing_groups = ceil_div(plan.groups, plan.turns);
  using Array = Partials<Number>;
  auto& of = arguments.partials.of;
  of[kProjection] = Array{nullptr, gradients.projection, parts * (plan.slices + 1), hidden};
  of[kBias] = Array{nullptr, gradients.bias, parts, hidden};
  of[kWeight] = Array{nullptr, gradients.weight, parts, hidden * embed};
  of[kInputAware] = Array{nullptr, gradients.input_aware, sharing_groups, problem.pairs * embed};
  of[kOutputAware] = Array{nullptr, gradients.output_aware, sharing_groups, problem.pairs * embed};
  of[kEmbeddings] = Array{nullptr, gradients.embeddings, plan.splits, split_size};

  int reduce_blocks = 0;
  for (Array& partials : of) {
    partials.ways = 1;  // enough that a thread waits for memory only a few times
    while (partials.ways < 64 && partials.count > 16 * partials.ways) partials.ways *= 2;
    partials.first_block = reduce_blocks;
    reduce_blocks += ceil_div(partials.size, kReduceThreads / partials.ways);
  }
  allocate_scratch(call, [&](auto take) {
    if (plan.fields < 0) {
      take(arguments.fields, int64_t(parts) * plan.slices * problem.fields * kFieldQuads);
    }
    for (Array& partials : of) {
      take(partials.parts, int64_t(partials.count) * partials.size);
    }
  });

  const auto run = [&](auto math, auto units, auto shared) {
    constexpr Math kMath = decltype(math)::value;
    constexpr int kUnits = decltype(units)::value;
    constexpr bool kShared = decltype(shared)::value && kMath != Math::kCores;
    constexpr bool kMayRescore = kType == DType::kFloat32 && kUnits <= kWordUnits;
    for (; arguments.turn < plan.turns; ++arguments.turn) {
      launch(rescores(problem) ? &backward_kernel<T, kMath, kUnits, kShared, kMayRescore>
                               : &backward_kernel<T, kMath, kUnits, kShared, false>,
             dim3(plan.slices, plan.groups, plan.splits), plan.warps * kWarp, plan.shared_bytes,
             call, arguments);
    }
  };
  if (plan.fields >= 0) {
    dispatch<T, 16, 32, 64, 256>(
        plan, [&](auto math, auto units) { run(math, units, std::true_type{}); });
  } else {
    dispatch<T, 32, 256>(plan, [&](auto math, auto units) { run(math, units, std::false_type{}); });
  }
  launch(reduce_kernel<T>, dim3(reduce_blocks), kReduceThreads, kReduceThreads * sizeof(Number),
         call, arguments.partials);
}

}  // namespace iofm::cuda
