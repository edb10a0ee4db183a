# The contract's cases and reference, which need nothing but the library.
add_library(test_support STATIC
  array.cpp clauses.cpp contract.cpp decoding.cpp formats.cpp full_card.cpp heads.cpp inputs.cpp
  linear.cpp linear_reference.cpp products.cpp plan_sweep.cpp random_cases.cpp run.cpp distillation.cpp sampling.cpp)
softlane_compile_settings(test_support)
target_include_directories(test_support PUBLIC ..)
softlane_batch(test_support 8)
# The reference takes most of a test's time, and is not what the sanitizers are there to check.
target_compile_options(test_support PRIVATE -O2 -fno-sanitize=address,undefined)
set_source_files_properties(array.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ${CMAKE_CROSSCOMPILING})
set_source_files_properties(clauses.cpp PROPERTIES COMPILE_OPTIONS -O0)

if(SOFTLANE_BUILD_ONNXRUNTIME AND SOFTLANE_USES_CUDA)
  add_library(provider_checks OBJECT ../../onnx/check_cuda_provider.cpp)
  softlane_compile_settings(provider_checks)
  target_compile_options(provider_checks PRIVATE -O0)
  target_include_directories(provider_checks PRIVATE ${softlane_SOURCE_DIR}/bindings)
  target_link_libraries(provider_checks PUBLIC test_support)
  add_executable(check_cuda_provider)
  target_link_libraries(check_cuda_provider PRIVATE
    provider_checks softlane_onnxruntime_ops softlane::ops)
endif()

add_executable(check_contract check_contract.cpp)
softlane_compile_settings(check_contract)
target_link_libraries(check_contract PRIVATE test_support softlane::ops)

# Only scripts/other_commit.py links it. This keeps it compiling, and under the linters.
add_library(hash_results OBJECT hash_results.cpp)
softlane_compile_settings(hash_results)
target_link_libraries(hash_results PRIVATE test_support)

add_executable(check_threads check_threads.cpp)
softlane_compile_settings(check_threads)
target_link_libraries(check_threads PRIVATE softlane::softlane)
