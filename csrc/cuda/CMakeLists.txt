# This project picks the targets itself, below.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
if(CUDAToolkit_VERSION VERSION_LESS 12.0)
  message(FATAL_ERROR "nvcc ${CUDAToolkit_VERSION} is older than 12.0")
endif()

include(targets.cmake)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_targets
                COMMAND_ERROR_IS_FATAL ANY)
iofm_cuda_target_flags("$ENV{TORCH_CUDA_ARCH_LIST}" "${known_targets}" target_flags)
if(NOT target_flags)
  message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST='$ENV{TORCH_CUDA_ARCH_LIST}' names no GPU "
                      "from 7.5 on that nvcc ${CUDAToolkit_VERSION} knows")
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${target_flags};-Xfatbin=-compress-all>")

pybind11_add_module(_iofm_cuda NO_EXTRAS module.cpp plan.cpp device.cu)
target_link_libraries(_iofm_cuda PRIVATE CUDA::cudart_static)
foreach(dtype Float32 Float64 BFloat16 Float16)
  add_library(cuda_${dtype} OBJECT kernels.cu)
  target_compile_definitions(cuda_${dtype} PRIVATE IOFM_DTYPE=k${dtype})
  target_link_libraries(_iofm_cuda PRIVATE cuda_${dtype})
endforeach()
