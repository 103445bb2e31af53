cmake_minimum_required(VERSION 3.25...3.31)
project(
  fulmen
  VERSION 0.2.0
  DESCRIPTION "Exact attention kernels"
  LANGUAGES CXX)

# The options are described in docs/building.md.
set(FULMEN_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO if there is a toolkit")
set_property(CACHE FULMEN_CUDA PROPERTY STRINGS AUTO ON OFF)
set(FULMEN_KERNELS all CACHE STRING "The 16-bit attention kernels to build, such as bf16_d128")
option(FULMEN_PYTHON "Build the Python module fulmen._core" OFF)
option(FULMEN_TESTS "Build the C++ and GPU tests" ${PROJECT_IS_TOP_LEVEL})
option(FULMEN_DEBUG_BARRIERS "Make a GPU barrier wait that never ends trap" OFF)
option(FULMEN_PTXAS_REPORTS "Keep ptxas's report beside each GPU object file" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(GNUInstallDirs)
include(FulmenCompiler)
include(FulmenCuda)
include(FulmenDependencies)
include(FulmenKernels)

add_subdirectory(src)

if(FULMEN_PYTHON)
  add_subdirectory(python)
endif()

if(FULMEN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(NOT SKBUILD)
  include(FulmenInstall)
endif()
