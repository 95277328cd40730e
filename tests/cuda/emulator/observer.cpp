// Shows each launch to an observer, which decides whether it runs. emulation.py compiles
// machine.cpp with its `launch` renamed, so that this one comes first.
#include "cuda_runtime.h"

namespace emulator {

using Observer = bool (*)(const void* kernel, unsigned x, unsigned y, unsigned z);
static Observer observer;

decltype(launch) run_launch;

cudaError_t launch(const void* kernel, const std::function<void()>& thread, dim3 grid, dim3 block,
                   size_t shared_bytes) {
  if (observer && !observer(kernel, grid.x, grid.y, grid.z)) return cudaSuccess;
  return run_launch(kernel, thread, grid, block, shared_bytes);
}

extern "C" __attribute__((visibility("default"))) void observe_launches(Observer new_observer) {
  observer = new_observer;
}

}  // namespace emulator
