# Finds nvcc, and compiles the CUDA kernels with it.

set(SOFTLANE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
set_property(CACHE SOFTLANE_CUDA PROPERTY STRINGS AUTO ON OFF)
string(TOUPPER "${SOFTLANE_CUDA}" cuda_wanted)
if(NOT cuda_wanted MATCHES "^(AUTO|ON|OFF|TRUE|FALSE|YES|NO|1|0)$")
  message(FATAL_ERROR "SOFTLANE_CUDA is '${SOFTLANE_CUDA}', but must be ON, OFF or AUTO")
endif()

# Sets `reason` to why `nvcc` cannot be used, or to nothing if it can.
function(softlane_check_nvcc nvcc reason)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE version ERROR_QUIET)
  string(REGEX MATCH "release ([0-9.]+)" version "${version}")
  set(${reason} "" PARENT_SCOPE)
  # pyproject.toml asks for this version too. Older ones cannot ask nvcc for C++20.
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set(${reason} "CMake was ${CMAKE_VERSION}, but CUDA needs 3.25.2 or later" PARENT_SCOPE)
  elseif(version AND CMAKE_MATCH_1 VERSION_LESS 12.0)
    set(${reason} "nvcc was ${CMAKE_MATCH_1}, but must be 12.0 or later" PARENT_SCOPE)
  elseif(NOT CMAKE_CUDA_COMPILER)
    # So that a toolkit that was mended since the last try is found.
    unset(CMAKE_CUDA_COMPILER CACHE)
    include(CheckLanguage)
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      set(${reason} "nvcc could not compile a test program, perhaps with this C++ compiler" PARENT_SCOPE)
    endif()
  endif()
endfunction()

# show_config() prints this reason.
set(SOFTLANE_WHY_NO_CUDA "SOFTLANE_CUDA was OFF")
if(cuda_wanted STREQUAL "AUTO" AND NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(SOFTLANE_WHY_NO_CUDA "the system was not Linux")
elseif(cuda_wanted)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS nvcc_flags)
  else()
    find_program(nvcc nvcc PATHS ENV CUDA_PATH PATH_SUFFIXES bin NO_CACHE
      NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH NO_CMAKE_SYSTEM_PATH)
  endif()
  if(nvcc)
    softlane_check_nvcc(${nvcc} SOFTLANE_WHY_NO_CUDA)
  else()
    set(SOFTLANE_WHY_NO_CUDA "nvcc was not on the PATH or in CUDACXX")
  endif()
  if(SOFTLANE_WHY_NO_CUDA AND NOT cuda_wanted STREQUAL "AUTO")
    message(FATAL_ERROR "SOFTLANE_CUDA is ON, but ${SOFTLANE_WHY_NO_CUDA}.")
  elseif(SOFTLANE_WHY_NO_CUDA AND nvcc)
    message(WARNING "Found ${nvcc}, but will build without CUDA: ${SOFTLANE_WHY_NO_CUDA}.")
  endif()
endif()
if(SOFTLANE_WHY_NO_CUDA)
  set(SOFTLANE_USES_CUDA OFF)
else()
  set(SOFTLANE_USES_CUDA ON)
endif()

# Adds the runtime of a build without CUDA to `target`.
function(softlane_add_absent_cuda target)
  set(source ${softlane_SOURCE_DIR}/src/cuda/absent.cpp)
  target_sources(${target} PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES
    COMPILE_DEFINITIONS SOFTLANE_WHY_NO_CUDA="${SOFTLANE_WHY_NO_CUDA}")
endfunction()

if(SOFTLANE_USES_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Most of nvcc's time goes into making PTX. That for sm_90 serves every later card, and is kept
    # for the driver to compile for those that are not named here.
    set(CMAKE_CUDA_ARCHITECTURES 80-real)
    set(later_cards compute_90,sm_90)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  if(later_cards)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      string(APPEND later_cards ,sm_100)
    endif()
    set(SOFTLANE_LATER_CARDS "--generate-code=arch=compute_90,code=[${later_cards}]")
  endif()
endif()

# Adds the kernels to `target`, as object libraries that `configure(<library>)` has set up.
function(softlane_add_cuda_kernels target configure)
  set(folder ${softlane_SOURCE_DIR}/src/cuda/kernels)
  foreach(element float double Float16 BFloat16 small)
    set(kernels ${target}_cuda_${element})
    if(element STREQUAL "small")
      add_library(${kernels} OBJECT ${folder}/small_kernels.cu)
    else()
      add_library(${kernels} OBJECT ${folder}/walks.cu ${folder}/held_rows.cu)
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
