// Stands in for the CUDA runtime, so that a C++ compiler builds the unchanged kernels and
// launchers. machine.cpp runs them, one fiber for each thread.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads, ...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim;

using cudaStream_t = void*;
using cudaError_t = const char*;  // the message
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {
  int ptxVersion;
};

namespace emulator {

cudaError_t launch(const void* kernel, const std::function<void()>& thread, dim3 grid, dim3 block,
                   size_t shared_bytes);
cudaError_t allow_shared(const void* kernel, int bytes);
int architecture();
uint64_t shuffle(uint64_t value, int lane);

template <typename To, typename From>
To bits_as(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <typename Arguments>
void call(void (*kernel)(Arguments), void* arguments) {
  kernel(*static_cast<Arguments*>(arguments));
}

}  // namespace emulator

cudaError_t cudaSetDevice(int index);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)()) {
  attributes->ptxVersion = emulator::architecture();
  return attributes->ptxVersion < 75 ? "no kernel image is available" : cudaSuccess;
}

template <typename Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments), cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <typename Kernel>
cudaError_t cudaLaunchKernel(const Kernel* kernel, dim3 grid, dim3 block, void** parameters,
                             size_t shared_bytes, cudaStream_t) {
  const auto thread = [&] { emulator::call(kernel, parameters[0]); };
  return emulator::launch(reinterpret_cast<const void*>(kernel), thread, grid, block, shared_bytes);
}

void __syncthreads();
inline void __syncwarp() { emulator::shuffle(0, 0); }

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::bits_as<T>(emulator::shuffle(emulator::bits_as<uint64_t>(value), lane));
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }
using std::fma;
inline float __fdividef(float x, float y) { return x / y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __uint_as_float(uint32_t bits) { return emulator::bits_as<float>(bits); }
inline uint32_t __float_as_uint(float x) { return emulator::bits_as<uint32_t>(x); }

inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return uint32_t((uint64_t(high) << 32 | low) << (shift & 31) >> 32);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const int byte = selector >> 4 * i & 7;
    result |= ((byte < 4 ? low : high) >> byte % 4 * 8 & 0xff) << 8 * i;
  }
  return result;
}
