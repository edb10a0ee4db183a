# The settings that all of softlane's own code is compiled with.
function(softlane_compile_settings target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE
    ${softlane_SOURCE_DIR}/include ${softlane_SOURCE_DIR}/src)
  # The error-free sums and products hold only if the compiler fuses nothing of its own accord.
  target_compile_options(${target} PRIVATE -ffp-contract=off -Wall -Wextra
    $<$<BOOL:${SOFTLANE_WERROR}>:-Werror>)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON)
  if(NOT BUILD_SHARED_LIBS)
    set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  endif()
endfunction()

# Compiles a target's files `count` at a time: most of their time goes into the same headers.
function(softlane_batch target count)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${count})
endfunction()

# Another library in the process may have a CUDA runtime of its own.
function(softlane_hide_libraries target)
  if(SOFTLANE_USES_CUDA OR CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_link_options(${target} PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
  endif()
endfunction()
