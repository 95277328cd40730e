// The Python module `_iofm_cuda`; iofm_ext/ops/cuda.py is its only caller. The GIL stays held:
// calls are short, and it guards the table of devices.
#include <map>

#include "bindings.h"
#include "cuda/launch.h"

namespace iofm::cuda {
namespace {

namespace py = pybind11;

// Makes the device current for this module's own copy of the CUDA runtime.
const Device& select_device(int index) {
  static std::map<int, Device> devices;
  check(cudaSetDevice(index));
  auto known = devices.find(index);
  if (known == devices.end()) known = devices.emplace(index, describe_device(index)).first;
  return known->second;
}

// Calls run(dtype, call) with the dtype as a compile-time constant. `context` is (device, stream,
// allow TF32, allocate), where allocate(bytes) returns a tensor. Torch lets only later work on this
// stream reuse its memory, so it may be dropped as soon as the kernels are launched.
template <typename Run>
void with_call(const py::tuple& problem, const py::tuple& context, Run run) {
  py::object scratch;
  const Call call{to_problem(problem), select_device(context[0].cast<int>()),
                  cudaStream_t(context[1].cast<uintptr_t>()), context[2].cast<bool>(),
                  [&](int64_t bytes) {
                    scratch = context[3](bytes);
                    return address(scratch);
                  }};
  switch (call.problem.dtype) {
    case DType::kFloat32:
      return run(std::integral_constant<DType, DType::kFloat32>{}, call);
    case DType::kFloat64:
      return run(std::integral_constant<DType, DType::kFloat64>{}, call);
    case DType::kBFloat16:
      return run(std::integral_constant<DType, DType::kBFloat16>{}, call);
    case DType::kFloat16:
      return run(std::integral_constant<DType, DType::kFloat16>{}, call);
  }
}

void run_forward(const py::tuple& problem, const py::tuple& outputs, const py::tuple& context) {
  with_call(problem, context, [&](auto dtype, const Call& call) {
    forward<decltype(dtype)::value>(call, to_outputs(outputs));
  });
}

void run_forward_part(const py::tuple& problem, int pairs, py::handle scores, py::handle masses,
                      const py::tuple& context) {
  with_call(problem, context, [&](auto dtype, Call call) {
    call.problem.pairs = pairs;
    forward<decltype(dtype)::value>(call, {address(scores), {}, {}, {}, address(masses)});
  });
}

void run_backward(const py::tuple& problem, py::handle state, py::handle grad_scores,
                  const py::tuple& gradients, const py::tuple& context) {
  with_call(problem, context, [&](auto dtype, const Call& call) {
    backward<decltype(dtype)::value>(call, address(state), address(grad_scores),
                                     to_gradients(gradients));
  });
}

py::dict describe(const Plan& plan) {
  using namespace py::literals;
  return py::dict("math"_a = int(plan.math), "warp_units"_a = plan.warp_units,
                  "passes"_a = plan.passes, "warps"_a = plan.warps, "splits"_a = plan.splits,
                  "shared_bytes"_a = plan.shared_bytes);
}

// What forward and backward would do on a described card. Needs no GPU.
py::tuple plans(int dtype, int64_t batch, int fields, int embed, int hidden, int multiprocessors,
                int shared_bytes, bool tensor_cores, bool allow_tf32) {
  const Problem problem{DType(dtype), batch, fields, fields * (fields - 1) / 2, embed, hidden};
  const Device device{multiprocessors, shared_bytes, tensor_cores};
  const ForwardPlan first = plan_forward(problem, device, allow_tf32);
  const BackwardPlan second = plan_backward(problem, device, allow_tf32);
  py::dict forward = describe(first), backward = describe(second);
  forward["one_slice"] = first.one_slice;
  forward["sharers"] = first.sharers;
  forward["step_rounds"] = first.step_pairs / (2 * first.pair_warps);
  forward["embeddings_stay"] = first.embeddings.stride == 0;
  forward["all_fields"] = first.all_fields;
  forward["row_steps"] = ceil_div(first.slices, first.step_slices);
  backward["block_tiles"] = ceil_div(second.tiles, second.groups);
  backward["fields_in_shared"] = second.fields >= 0;
  backward["rescores"] = rescores(problem);
  backward["turns"] = second.turns;
  return py::make_tuple(forward, backward);
}

}  // namespace
}  // namespace iofm::cuda

PYBIND11_MODULE(_iofm_cuda, module) {
  module.attr("__version__") = IOFM_VERSION;
  module.def("check_device", [](int index) { iofm::cuda::select_device(index); });
  module.def("forward", iofm::cuda::run_forward);
  module.def("forward_part", iofm::cuda::run_forward_part);
  module.def("backward", iofm::cuda::run_backward);
  module.def("plans", iofm::cuda::plans);
}
