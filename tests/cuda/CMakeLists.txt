# The CUDA back end without a GPU: its own kernels and driver, on a stand-in for CUDA (see host/).

find_package(Boost REQUIRED CONFIG COMPONENTS context)

# The stand-in's device.h comes first on the include path.
function(softlane_host_settings target)
  softlane_compile_settings(${target})
  target_include_directories(${target} BEFORE PRIVATE host)
endfunction()

file(GLOB_RECURSE kernel_sources ${PROJECT_SOURCE_DIR}/src/*.cu)
# A row op leaves the sums that a call does not use unset.
set_source_files_properties(${kernel_sources} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-O1;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")

add_library(softlane_on_host STATIC ${SOFTLANE_HOST_OBJECTS} ${SOFTLANE_TENSOR_OBJECTS}
  $<TARGET_OBJECTS:softlane_driver> ${PROJECT_SOURCE_DIR}/src/arrays/cuda/kernels.cu
  host/executor.cpp host/global_memory.cpp host/streams.cpp host/test_cublas.cpp host/test_runtime.cpp)
softlane_host_settings(softlane_on_host)
softlane_add_cuda_kernels(softlane_on_host softlane_host_settings)
target_include_directories(softlane_on_host SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(softlane_on_host PRIVATE Boost::context ${CMAKE_DL_LIBS} ${SOFTLANE_RUNTIME_LIBRARIES})

add_executable(cuda_tests
  executor_test.cpp fast_math_test.cpp graph_test.cpp plan_test.cpp runtime_test.cpp
  self_check_test.cpp traffic_test.cpp)
target_include_directories(cuda_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(cuda_tests PRIVATE -O0)
softlane_batch(cuda_tests 6)
softlane_host_settings(cuda_tests)
target_link_libraries(cuda_tests PRIVATE test_suite tensor_suite softlane_on_host)
add_suite(cuda cuda_tests portable "Contract.*:Shapes.*:Values.*:Tensors.*:Products.*:Cuda*"
  SOFTLANE_TEST_DEVICE=cuda)

add_executable(train_on_host)
target_link_libraries(train_on_host PRIVATE train_example softlane_on_host)
add_test(NAME train_on_test_runtime COMMAND train_on_host)

if(SOFTLANE_BUILD_ONNXRUNTIME)
  add_executable(cuda_provider_on_host)
  target_link_libraries(cuda_provider_on_host PRIVATE
    provider_checks softlane_onnxruntime_ops softlane_on_host)
  add_test(NAME cuda_provider_on_test_runtime COMMAND cuda_provider_on_host)
endif()

# The Python module once more, on the test runtime. tests/gpu loads it in the place of the real one.
if(SOFTLANE_BUILD_PYTHON)
  add_library(native_on_test_runtime MODULE $<TARGET_OBJECTS:_native> host/python_hooks.cpp)
  softlane_host_settings(native_on_test_runtime)
  target_include_directories(native_on_test_runtime SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(native_on_test_runtime PRIVATE softlane_on_host nanobind-static)
  target_link_options(native_on_test_runtime PRIVATE $<TARGET_PROPERTY:_native,LINK_OPTIONS>)
  set_target_properties(native_on_test_runtime PROPERTIES PREFIX "")
endif()
