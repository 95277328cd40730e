// The Python module _iofm_cpu. iofm_ext/ops/cpu.py is its only caller for the interaction.

#include <pybind11/stl.h>

#include "bindings.h"
#include "cpu/interaction.h"
#include "cpu/optim.h"
#include "cpu/pages.h"
#include "cpu/state.h"

namespace py = pybind11;
using namespace iofm;

static void forward(const py::tuple& packed_problem, const py::tuple& packed_outputs,
                    const std::string& instruction_set, int threads) {
  const Problem problem = to_problem(packed_problem);
  const Outputs outputs = to_outputs(packed_outputs);
  py::gil_scoped_release release;
  cpu::forward(problem, outputs, instruction_set, threads);
}

static int64_t backward(const py::tuple& packed_problem, py::handle state, py::handle grad_scores,
                        py::handle table_rows, const py::tuple& packed_gradients,
                        const std::string& instruction_set, int threads) {
  const Problem problem = to_problem(packed_problem);
  const Gradients gradients = to_gradients(packed_gradients);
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
}
