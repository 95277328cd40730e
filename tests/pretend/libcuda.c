// Stands in for libcuda.so.1, as far as Triton's launcher needs it. It refuses the launches that a
// driver would, hands the others to an observer, and runs nothing.
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

struct CUfunc_st {
  char* name;
  int allowed_shared_bytes;
};

typedef void (*Observer)(const char* name, size_t x, size_t y, size_t z, size_t threads,
                         size_t shared_bytes, CUstream stream, void** arguments);

enum { kMostCards = 16, kMostThreads = 1024, kMostBlocksInYOrZ = 65535 };

static Observer observer;
static struct {
  int architecture, multiprocessors, shared_bytes;
} cards[kMostCards];

void observe_launches(Observer new_observer) { observer = new_observer; }

void describe_card(int card, int architecture, int multiprocessors, int shared_bytes) {
  cards[card].architecture = architecture;
  cards[card].multiprocessors = multiprocessors;
  cards[card].shared_bytes = shared_bytes;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  const size_t threads = config->blockDimX * config->blockDimY * config->blockDimZ;
  if (config->gridDimX >> 31 || config->gridDimY > kMostBlocksInYOrZ ||
      config->gridDimZ > kMostBlocksInYOrZ || threads > kMostThreads ||
      config->sharedMemBytes > function->allowed_shared_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (observer) {
    observer(function->name, config->gridDimX, config->gridDimY, config->gridDimZ, threads,
             config->sharedMemBytes, config->hStream, arguments);
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice card) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = cards[card].architecture / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *value = cards[card].architecture % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return *value = cards[card].multiprocessors, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return *value = cards[card].shared_bytes, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return *value = 32, CUDA_SUCCESS;
    default:
      return *value = 0, CUDA_SUCCESS;
  }
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = malloc(sizeof **function);
  **function = (struct CUfunc_st){strdup(name), 48 * 1024};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kMostThreads : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    function->allowed_shared_bytes = value;
  }
  return CUDA_SUCCESS;
}

// The pretend device has already refused the host's tensors.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return *(CUdeviceptr*)value = pointer, CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_INVALID_VALUE ? "invalid argument" : "unsupported by the stand-in";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* card, int number) { return *card = number, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)cards, CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

// Triton links these, but a launch does not call them.
#define UNSUPPORTED(name) __typeof__(name) name __attribute__((alias("unsupported")))
static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }
UNSUPPORTED(cuCtxGetDevice);
UNSUPPORTED(cuCtxGetLimit);
UNSUPPORTED(cuCtxSetCurrent);
UNSUPPORTED(cuCtxSetLimit);
UNSUPPORTED(cuDevicePrimaryCtxRetain);
UNSUPPORTED(cuDriverGetVersion);
UNSUPPORTED(cuStreamIsCapturing);
