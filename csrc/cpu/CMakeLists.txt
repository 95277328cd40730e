pybind11_add_module(_iofm_cpu NO_EXTRAS module.cpp interaction.cpp optim.cpp sums/sums.cpp
  entries/parser.cpp entries/encoder.cpp)
# Compiling pybind11 takes most of these files' time, so they share it.
set_target_properties(_iofm_cpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(module.cpp sums/sums.cpp entries/parser.cpp entries/encoder.cpp
  PROPERTIES UNITY_GROUP bindings)
target_compile_options(_iofm_cpu PRIVATE -fno-math-errno -fno-trapping-math)  # or sqrt and ?: do not vectorise

# The vector loops are compiled once for each instruction set; isa.h picks at run time.
function(add_loops name)
  cmake_parse_arguments(PARSE_ARGV 1 loops "" "" "SOURCES;FLAGS")
  add_library(loops_${name} OBJECT ${loops_SOURCES})
  target_compile_definitions(loops_${name} PRIVATE IOFM_ISA=${name})
  target_compile_options(loops_${name} PRIVATE -ffp-contract=fast -fvisibility=hidden -Wno-psabi ${loops_FLAGS})
  target_link_libraries(_iofm_cpu PRIVATE loops_${name})
endfunction()

set(all_loops loops.cpp sums/loops.cpp)
add_loops(baseline SOURCES ${all_loops})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mbmi2)
  add_loops(avx2 SOURCES ${all_loops} FLAGS -mavx2 -mfma -mbmi2)
  add_loops(avx512 SOURCES ${all_loops} FLAGS ${avx512})
  target_compile_definitions(_iofm_cpu PRIVATE IOFM_X86)

  # Compilers learnt the flag before the test for it at run time.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avx512bf16\"); }" knows_avx512_bf16)
  if(knows_avx512_bf16)
    add_loops(avx512_bf16 SOURCES loops.cpp FLAGS ${avx512} -mavx512bf16)
    target_compile_definitions(_iofm_cpu PRIVATE IOFM_AVX512_BF16)
  endif()
endif()

# On Linux this shares torch's libgomp. On macOS a second OpenMP runtime aborts the process.
if(NOT APPLE)
  find_package(OpenMP REQUIRED)
  target_link_libraries(_iofm_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()
