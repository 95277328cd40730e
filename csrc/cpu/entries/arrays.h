// NumPy arrays in and out.
#pragma once

#include <pybind11/numpy.h>

#include <vector>

namespace iofm::entries {

// An argument of another dtype or layout is copied.
template <typename T>
using Array = pybind11::array_t<T, pybind11::array::c_style | pybind11::array::forcecast>;

template <typename T>
Array<T> to_array(const std::vector<T>& items, size_t count) {
  return Array<T>(count, items.data());
}

template <typename T>
Array<T> to_array(const std::vector<T>& items) {
  return to_array(items, items.size());
}

void bind_parser(pybind11::module_& module);
void bind_encoder(pybind11::module_& module);

}  // namespace iofm::entries
