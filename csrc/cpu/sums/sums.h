// The sums of LR, FM and FFM on the CPU. iofm_ext/ops/sums.py is their only caller.
#pragma once

#include <pybind11/pybind11.h>

namespace iofm {

void bind_sums(pybind11::module_& module);

}  // namespace iofm
