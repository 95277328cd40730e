cmake_minimum_required(VERSION 3.24)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(iofm_ext LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Python refuses a module that was built from another version of the source.
file(STRINGS iofm_ext/version.py version_line REGEX "^__version__")
string(REGEX MATCH "\".*\"" quoted_version "${version_line}")
add_compile_definitions(IOFM_VERSION=${quoted_version})
include_directories(csrc)

# Each module is a build of its own, so that nothing nvcc does can stop the CPU's.
set(IOFM_MODULE cpu CACHE STRING "The module to build: cpu or cuda")
add_subdirectory(csrc/${IOFM_MODULE})
