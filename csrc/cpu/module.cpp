// The Python module _iofm_cpu. iofm_ext/ops/cpu.py is its only caller for the interaction.

#include <pybind11/stl.h>

#include "bindings.h"
#include "cpu/entries/arrays.h"
#include "cpu/interaction.h"
#include "cpu/optim.h"
#include "cpu/pages.h"
#include "cpu/state.h"
#include "cpu/sums/sums.h"

namespace py = pybind11;
using namespace iofm;

// The kernels trust the state's size, so a short one would let them write or read past its end.
static void check_state(const Problem& problem, py::handle state) {
  const cpu::StateSize size =
      cpu::state_size(problem.hidden, problem.dtype == DType::kFloat64 ? 8 : 4);
  const int64_t packs = (problem.batch + cpu::kPack - 1) / cpu::kPack * problem.pairs;
  const int64_t needed = size.fixed + size.per_pack * packs +
                         size.per_kept_pack * std::min(packs, size.most_kept_packs);
  const int64_t given = state.is_none() ? 0 : state.attr("nbytes").cast<int64_t>();
  if (given < needed)
    throw py::value_error("the state has " + std::to_string(given) + " bytes, but needs " +
                          std::to_string(needed));
}

static void forward(const py::tuple& packed_problem, const py::tuple& packed_outputs,
                    const std::string& instruction_set, int threads) {
  const Problem problem = to_problem(packed_problem);
  const Outputs outputs = to_outputs(packed_outputs);
  if (!packed_outputs[3].is_none()) check_state(problem, packed_outputs[3]);
  py::gil_scoped_release release;
  cpu::forward(problem, outputs, instruction_set, threads);
}

static int64_t backward(const py::tuple& packed_problem, py::handle state, py::handle grad_scores,
                        py::handle table_rows, const py::tuple& packed_gradients,
                        const std::string& instruction_set, int threads) {
  const Problem problem = to_problem(packed_problem);
  const Gradients gradients = to_gradients(packed_gradients);
  check_state(problem, state);
  void *memory = address(state), *upstream = address(grad_scores);
  int64_t* rows = address<int64_t>(table_rows);
  py::gil_scoped_release release;
  return cpu::backward(problem, memory, upstream, rows, gradients, instruction_set, threads);
}

PYBIND11_MODULE(_iofm_cpu, module) {
  module.attr("__version__") = IOFM_VERSION;
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("state_size", [](int hidden, int number_bytes) {
    const cpu::StateSize size = cpu::state_size(hidden, number_bytes);
    return std::tuple(size.fixed, size.per_pack, size.per_kept_pack, size.most_kept_packs);
  });
  module.def("forward", forward);
  module.def("backward", backward);
  module.def("prefer_huge_pages", [](uintptr_t memory, int64_t bytes) {
    cpu::prefer_huge_pages(reinterpret_cast<void*>(memory), bytes);
  });
  bind_optimizers(module);
  bind_sums(module);
  entries::bind_parser(module);
  entries::bind_encoder(module);
}
