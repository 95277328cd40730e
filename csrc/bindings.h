// Python's tuples of sizes and tensors (iofm_ext/ops/native.py) to the structs of problem.h.
#pragma once

#include <pybind11/pybind11.h>

#include "problem.h"

namespace iofm {

// Null for None.
template <typename T = void>
T* address(pybind11::handle tensor) {
  if (tensor.is_none()) return nullptr;
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  const auto number = pybind11::reinterpret_steal<pybind11::object>(
      PyObject_CallMethodNoArgs(tensor.ptr(), method));
  if (!number) throw pybind11::error_already_set();
  return static_cast<T*>(PyLong_AsVoidPtr(number.ptr()));
}

inline Problem to_problem(const pybind11::tuple& packed) {
  const pybind11::tuple items = packed[0], sizes = packed[1];
  Problem problem;
  problem.dtype = DType(packed[2].cast<int>());
  problem.table_rows = packed[3].cast<int64_t>();
  problem.drop_threshold = packed[4].cast<uint32_t>();
  problem.batch = sizes[0].cast<int64_t>();
  problem.fields = sizes[1].cast<int>();
  problem.pairs = problem.fields * (problem.fields - 1) / 2;
  problem.embed = sizes[2].cast<int>();
  problem.hidden = sizes[3].cast<int>();
  problem.embeddings = address(items[0]);
  problem.input_aware = address(items[1]);
  problem.output_aware = address(items[2]);
  problem.weight = address(items[3]);
  problem.bias = address(items[4]);
  problem.projection = address(items[5]);
  problem.mask = address<uint8_t>(items[6]);
  problem.index = address<int64_t>(items[7]);
  problem.values = address(items[8]);
  problem.seed = address<int64_t>(items[9]);
  problem.temperature = items[10].cast<double>();
  problem.keep_scale = 1 / (1 - items[11].cast<double>());
  problem.shared_dropout = items[12].cast<bool>();
  return problem;
}

inline Outputs to_outputs(const pybind11::tuple& items) {
  return {address(items[0]), address(items[1]), address(items[2]), address(items[3])};
}

inline Gradients to_gradients(const pybind11::tuple& items) {
  return {address(items[0]), address(items[1]), address(items[2]),
          address(items[3]), address(items[4]), address(items[5])};
}

}  // namespace iofm
