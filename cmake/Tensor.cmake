# The tensor library, on top of softlane::ops.

add_library(softlane_tensor OBJECT
  src/arrays/cpu/blas.cpp
  src/arrays/cpu/choose_blocks.cpp
  src/arrays/cpu/map.cpp
  src/arrays/cpu/move.cpp
  src/arrays/cpu/reduce.cpp
  src/arrays/cuda/launches.cpp
  src/nn/modules.cpp
  src/nn/optim.cpp
  src/nn/steps.cpp
  src/tensor/autocast.cpp
  src/tensor/backward.cpp
  src/tensor/compute.cpp
  src/tensor/creation.cpp
  src/tensor/elementwise.cpp
  src/tensor/functions.cpp
  src/tensor/graph.cpp
  src/tensor/head.cpp
  src/tensor/indexing.cpp
  src/tensor/loss.cpp
  src/tensor/matmul.cpp
  src/tensor/print.cpp
  src/tensor/promotion.cpp
  src/tensor/reductions.cpp
  src/tensor/softmax.cpp
  src/tensor/storage.cpp
  src/tensor/tensor.cpp
  src/tensor/views.cpp)
softlane_compile_settings(softlane_tensor)
softlane_batch(softlane_tensor 9)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES -O3)
  # Its loops are elsewhere, so -O3 would only take longer.
  target_compile_options(softlane_tensor PRIVATE $<$<CONFIG:Release>:-O2>)
endif()
set(SOFTLANE_TENSOR_OBJECTS $<TARGET_OBJECTS:softlane_tensor>)

foreach(isa IN LISTS SOFTLANE_ISAS)
  # These leave the floating-point flags and errno unspecified, and change no value.
  softlane_add_for_isa(softlane_tensor ${isa}
    "${SOFTLANE_FLAGS_${isa}};-ftree-vectorize;-fopenmp-simd;-fno-math-errno;-fno-trapping-math;$<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>"
    src/arrays/cpu/blocks.cpp)
  list(APPEND SOFTLANE_TENSOR_OBJECTS $<TARGET_OBJECTS:softlane_tensor_${isa}>)
endforeach()

add_library(softlane ${SOFTLANE_TENSOR_OBJECTS})
softlane_compile_settings(softlane)
target_link_libraries(softlane PUBLIC softlane_ops)
set_target_properties(softlane PROPERTIES VERSION ${PROJECT_VERSION} LINKER_LANGUAGE CXX)

if(SOFTLANE_USES_CUDA)
  add_library(softlane_cuda_arrays OBJECT src/arrays/cuda/kernels.cu)
  softlane_nvcc_settings(softlane_cuda_arrays)
  target_sources(softlane PRIVATE $<TARGET_OBJECTS:softlane_cuda_arrays>)
else()
  target_sources(softlane PRIVATE src/arrays/cuda/absent.cpp)
endif()
