cmake_minimum_required(VERSION 3.21)
# Apple's C++ library has std::pmr from this release on.
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS to run on")
project(softlane VERSION 0.2.0 LANGUAGES CXX)

option(SOFTLANE_BUILD_TESTS "Build the C++ tests and examples (needs GoogleTest)" OFF)
option(SOFTLANE_BUILD_GPU_CHECK "Build the contract suite as a program for scripts/gpu-check" OFF)
option(SOFTLANE_BUILD_PYTHON "Build the Python extension" OFF)
option(SOFTLANE_BUILD_ONNXRUNTIME "Build the custom-op library for ONNX Runtime" ${PROJECT_IS_TOP_LEVEL})
option(SOFTLANE_BUILD_C "Build the shared library for C" ${PROJECT_IS_TOP_LEVEL})
# Elsewhere, a second OpenMP runtime in a process with PyTorch's ends that process.
string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux is_linux)
option(SOFTLANE_OPENMP "Use OpenMP for threads, if the compiler has it" ${is_linux})
option(SOFTLANE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "softlane needs GCC 11 or Clang 14, or later; found ${CMAKE_CXX_COMPILER_ID}")
elseif(WIN32 AND NOT (MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  # GCC does not align the stack for AVX there.
  message(FATAL_ERROR "On Windows, softlane needs Clang for MinGW: see cmake/zig.cmake")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Compile.cmake)
include(cmake/Kernels.cmake)
include(cmake/Cuda.cmake)

# Everything that is compiled once, except the files that know which kernels there are.
add_library(softlane_common OBJECT
  src/core/dtype.cpp
  src/core/layout.cpp
  src/core/message.cpp
  src/core/version.cpp
  src/core/view.cpp
  src/core/workspace.cpp
  src/cpu/block_cache.cpp
  src/cpu/distillation.cpp
  src/cpu/float_mode.cpp
  src/cpu/launch.cpp
  src/cpu/loss.cpp
  src/cpu/penalties.cpp
  src/cpu/plan.cpp
  src/cpu/product.cpp
  src/cpu/product_plan.cpp
  src/cpu/row_values.cpp
  src/cpu/screen.cpp
  src/cpu/screening.cpp
  src/cpu/selection.cpp
  src/cpu/shards.cpp
  src/cpu/team.cpp
  src/cpu/thread_count.cpp
  src/cpu/threads.cpp
  src/cpu/tokens.cpp
  src/cuda/cublas.cpp
  src/cuda/devices.cpp
  src/cuda/head.cpp
  src/cuda/launch.cpp
  src/cuda/loss.cpp
  src/cuda/memory.cpp
  src/cuda/plan.cpp
  src/cuda/selection.cpp
  src/cuda/submission.cpp
  src/ops/checks.cpp
  src/ops/cross_entropy.cpp
  src/ops/decoding.cpp
  src/ops/distillation.cpp
  src/ops/head/checks.cpp
  src/ops/head/chunks.cpp
  src/ops/head/layer.cpp
  src/ops/head/losses.cpp
  src/ops/head/matrices.cpp
  src/ops/head/shards.cpp
  src/ops/logsumexp.cpp
  src/ops/loss_checks.cpp
  src/ops/onnx_losses.cpp
  src/ops/overlap.cpp
  src/ops/sampling.cpp
  src/ops/selection_call.cpp
  src/ops/self_check.cpp
  src/ops/softmax.cpp
  src/ops/trials.cpp)
if(WIN32)
  set(os_sources windows.cpp)
elseif(APPLE)
  set(os_sources posix.cpp macos.cpp)
else()
  set(os_sources posix.cpp linux.cpp cgroups.cpp)
endif()
list(TRANSFORM os_sources PREPEND src/core/os/)
target_sources(softlane_common PRIVATE ${os_sources})
# The system's macros must not reach other files.
set_source_files_properties(${os_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
softlane_compile_settings(softlane_common)
softlane_batch(softlane_common 8)
set_source_files_properties(src/core/version.cpp PROPERTIES
  COMPILE_DEFINITIONS SOFTLANE_VERSION="${PROJECT_VERSION}")

add_library(softlane_cpu OBJECT src/core/os/processor.cpp src/cpu/isa.cpp)
softlane_compile_settings(softlane_cpu)
set(SOFTLANE_HOST_OBJECTS $<TARGET_OBJECTS:softlane_common> $<TARGET_OBJECTS:softlane_cpu>)
foreach(isa IN LISTS SOFTLANE_ISAS)
  softlane_add_kernels(softlane_cpu ${isa} "${SOFTLANE_FLAGS_${isa}}" ${SOFTLANE_PRODUCT_FLAGS_${isa}})
  list(APPEND SOFTLANE_HOST_OBJECTS $<TARGET_OBJECTS:softlane_cpu_${isa}>)
endforeach()

add_library(softlane_ops ${SOFTLANE_HOST_OBJECTS})
softlane_compile_settings(softlane_ops)
if(SOFTLANE_USES_CUDA)
  add_library(softlane_driver OBJECT src/cuda/driver.cpp)
  softlane_compile_settings(softlane_driver)
  target_include_directories(softlane_driver SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_sources(softlane_ops PRIVATE src/cuda/load_cublas.cpp $<TARGET_OBJECTS:softlane_driver>)
  target_compile_definitions(softlane_ops PRIVATE
    SOFTLANE_CUBLAS="libcublas.so.${CUDAToolkit_VERSION_MAJOR}"
    SOFTLANE_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
  softlane_add_cuda_kernels(softlane_ops softlane_nvcc_settings)
  # The static runtime looks for the driver only when it is first called.
  target_link_libraries(softlane_ops PRIVATE CUDA::cudart_static)
  set_target_properties(softlane_ops PROPERTIES LINKER_LANGUAGE CXX)
else()
  softlane_add_absent_cuda(softlane_ops)
endif()
target_include_directories(softlane_ops PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(softlane_ops PUBLIC cxx_std_20)
set_target_properties(softlane_ops PROPERTIES EXPORT_NAME ops VERSION ${PROJECT_VERSION})

find_package(Threads REQUIRED)
set(SOFTLANE_RUNTIME_LIBRARIES Threads::Threads ${CMAKE_DL_LIBS})
set(SOFTLANE_USES_OPENMP OFF)
if(SOFTLANE_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    set(SOFTLANE_USES_OPENMP ON)
    list(APPEND SOFTLANE_RUNTIME_LIBRARIES OpenMP::OpenMP_CXX)
  endif()
endif()
target_link_libraries(softlane_common PRIVATE ${SOFTLANE_RUNTIME_LIBRARIES})
target_link_libraries(softlane_ops PRIVATE ${SOFTLANE_RUNTIME_LIBRARIES})

# The whole library. Programs that only call the ops can link softlane::ops alone.
include(cmake/Tensor.cmake)
add_library(softlane::ops ALIAS softlane_ops)
add_library(softlane::softlane ALIAS softlane)

if(SOFTLANE_BUILD_ONNXRUNTIME)
  add_subdirectory(bindings/onnxruntime)
endif()
if(SOFTLANE_BUILD_C AND NOT SKBUILD)
  add_subdirectory(bindings/c)
endif()
if(SOFTLANE_BUILD_PYTHON)
  add_subdirectory(bindings/python)
endif()
if(SOFTLANE_BUILD_TESTS OR SOFTLANE_BUILD_GPU_CHECK)
  add_subdirectory(tests/cpp/support)
endif()
if(SOFTLANE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(PROJECT_IS_TOP_LEVEL AND SOFTLANE_BUILD_PYTHON AND NOT SKBUILD)
  add_subdirectory(benchmarks)
endif()
include(cmake/Install.cmake)
