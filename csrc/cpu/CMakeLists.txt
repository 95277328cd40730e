pybind11_add_module(_iofm_cpu NO_EXTRAS module.cpp interaction.cpp optim.cpp sums/sums.cpp)
target_compile_options(_iofm_cpu PRIVATE -fno-math-errno)  # or sqrt does not vectorise

# The vector loops are compiled once for each instruction set; isa.h picks at run time.
function(add_loops name)
  add_library(loops_${name} OBJECT loops.cpp sums/loops.cpp)
  target_compile_definitions(loops_${name} PRIVATE IOFM_ISA=${name})
  target_compile_options(loops_${name} PRIVATE -ffp-contract=fast -fvisibility=hidden -Wno-psabi ${ARGN})
  target_link_libraries(_iofm_cpu PRIVATE loops_${name})
endfunction()

add_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_loops(avx2 -mavx2 -mfma -mbmi2)
  add_loops(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mbmi2)
  target_compile_definitions(_iofm_cpu PRIVATE IOFM_X86)
endif()

# On Linux this shares torch's libgomp. On macOS a second OpenMP runtime aborts the process.
if(NOT APPLE)
  find_package(OpenMP REQUIRED)
  target_link_libraries(_iofm_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()
