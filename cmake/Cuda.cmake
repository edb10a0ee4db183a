# Finds nvcc, and compiles the CUDA kernels with it.

set(SOFTLANE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
set_property(CACHE SOFTLANE_CUDA PROPERTY STRINGS AUTO ON OFF)
string(TOUPPER "${SOFTLANE_CUDA}" cuda_wanted)
if(NOT cuda_wanted MATCHES "^(AUTO|ON|OFF|TRUE|FALSE|YES|NO|1|0)$")
  message(FATAL_ERROR "SOFTLANE_CUDA is '${SOFTLANE_CUDA}', but must be ON, OFF or AUTO")
endif()

set(SOFTLANE_USES_CUDA OFF)
if(cuda_wanted)
  # The version is checked first, as an old nvcc would fail to enable the language.
  find_package(CUDAToolkit 12.0 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)
    if(NOT CMAKE_CUDA_COMPILER)
      # So that an nvcc that was installed since the last try is found.
      unset(CMAKE_CUDA_COMPILER CACHE)
    endif()
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(CUDAToolkit_FOUND AND CMAKE_CUDA_COMPILER)
    set(SOFTLANE_USES_CUDA ON)
  elseif(NOT cuda_wanted STREQUAL "AUTO")
    message(FATAL_ERROR "SOFTLANE_CUDA is ON, but that needs CMake 3.25.2 or later and a working "
                        "nvcc, 12.0 or later, on the PATH or in CUDACXX")
  endif()
endif()

if(SOFTLANE_USES_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Most of nvcc's time goes into making PTX. That for sm_90 serves every later card, and is kept
    # for the driver to compile for those that are not named here.
    set(CMAKE_CUDA_ARCHITECTURES 80-real)
    set(later_cards compute_90,sm_90)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      string(APPEND later_cards ,sm_100)
    endif()
    set(SOFTLANE_LATER_CARDS "--generate-code=arch=compute_90,code=[${later_cards}]")
  endif()
  enable_language(CUDA)
endif()

# Adds the kernels to `target`, as object libraries that `configure(<library>)` has set up.
function(softlane_add_cuda_kernels target configure)
  set(folder ${softlane_SOURCE_DIR}/src/cuda/kernels)
  foreach(element float double Float16 BFloat16 small)
    set(kernels ${target}_cuda_${element})
    if(element STREQUAL "small")
      add_library(${kernels} OBJECT ${folder}/small_kernels.cu)
    else()
      add_library(${kernels} OBJECT ${folder}/walks.cu)
      target_compile_definitions(${kernels} PRIVATE SOFTLANE_ELEMENT=${element})
    endif()
    cmake_language(CALL ${configure} ${kernels})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${kernels}>)
  endforeach()
endfunction()

function(softlane_nvcc_settings target)
  target_compile_features(${target} PRIVATE cuda_std_20)
  target_include_directories(${target} PRIVATE
    ${softlane_SOURCE_DIR}/include ${softlane_SOURCE_DIR}/src)
  # No fused arithmetic but what the formulas ask for, as on the CPU. A spill is a warning.
  target_compile_options(${target} PRIVATE --fmad=false --expt-relaxed-constexpr
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage -Xfatbin=-compress-all
    ${SOFTLANE_LATER_CARDS}
    $<$<BOOL:${SOFTLANE_WERROR}>:-Werror=all-warnings>)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
endfunction()
