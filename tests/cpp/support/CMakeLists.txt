# The contract's cases and reference, which need nothing but the library.
add_library(test_support STATIC
  array.cpp clauses.cpp contract.cpp formats.cpp inputs.cpp run.cpp)
softlane_compile_settings(test_support)
target_include_directories(test_support PUBLIC ..)
softlane_batch(test_support 6)
set_source_files_properties(clauses.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(check_contract check_contract.cpp)
softlane_compile_settings(check_contract)
target_link_libraries(check_contract PRIVATE test_support softlane::ops)
