# One program holds the suite, and ctest runs it once for each instruction set.

set(SOFTLANE_TEST_FILTER "*" CACHE STRING "The GoogleTest filter that ctest passes")

# Emulating AVX-512 is slow, so that takes all of the contract in float32 alone. For the other dtypes
# it takes the clauses that reach each of an instruction set's operations.
string(JOIN ":" emulated_filter Contract.*float32 Contract.*EveryWidth/softmax_*16
  Contract.*SpecialValues/* Contract.*Misalignment/* Contract.*PairOfLayouts/* Contract.*MixedTypes/*
  Contract.*RandomCases/* Contract.*WithMasks/* Contract.*WithExtras/*16 Contract.*OnEveryPlan/*
  Contract.Multiplies*
  Determinism.ForAnyLayout*
  LargeBatches.*Streaming* Isa.* FloatMode.* Conver* Shapes.* Values.* Tensors.* Threads.*)

if(CMAKE_CROSSCOMPILING)
  # The portable kernels have registers of NEON's size, so they stand for its plans and widths.
  string(JOIN ":" SOFTLANE_TEST_FILTER Contract.*SpecialValues/*float32
    Contract.*SpecialValues/softmax_* Contract.*SpecialValues/dense_* Contract.*EveryWidth/softmax_float32
    Contract.*Misalignment/softmax_* Contract.*MixedTypes/* Contract.*RandomCases/* Contract.*WithMasks/*
    Contract.*WithExtras/*float32 Contract.*Options*float32 Contract.*OnEveryPlan/*float32
    Contract.*OnEveryPlan/softmax_b* Contract.Multiplies* Contract.Decodes*float32
    Contract.Decodes*bfloat16 Determinism.ForAnyLayout*float32 Isa.*
    FloatMode.* Conver* Shapes.* Values.* Tensors.* Threads.*-Tensors.AGraphDeeper*)
  # Debian's googletest package has the sources.
  set(INSTALL_GTEST OFF)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

add_library(test_suite OBJECT
  contract_test.cpp convert_test.cpp decoding_test.cpp determinism_test.cpp errors_test.cpp
  head_test.cpp large_test.cpp plan_test.cpp runtime_test.cpp shapes_test.cpp)
softlane_compile_settings(test_suite)
target_link_libraries(test_suite PUBLIC test_support GTest::gmock GTest::gtest GTest::gtest_main)
# The time is spent in support/; the tables only cost time to compile.
target_compile_options(test_suite PRIVATE -O0 -fno-sanitize=address,undefined)
softlane_batch(test_suite 4)

add_library(tensor_suite OBJECT tensor_test.cpp)
softlane_compile_settings(tensor_suite)
target_compile_options(tensor_suite PRIVATE -O0 -fno-sanitize=address,undefined)
target_link_libraries(tensor_suite PUBLIC test_support GTest::gmock)

add_executable(softlane_tests)
target_link_libraries(softlane_tests PRIVATE test_suite tensor_suite softlane::softlane)

add_library(train_example OBJECT ${PROJECT_SOURCE_DIR}/examples/tensors/train.cpp)
softlane_compile_settings(train_example)
add_executable(train)
target_link_libraries(train PRIVATE train_example softlane::softlane)
if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME train COMMAND train)
endif()

# In shards that ctest runs side by side, where spinning threads would hold each other up. Further
# arguments are set in the environment.
function(add_suite name program isa filter)
  foreach(shard RANGE 3)
    add_test(NAME ${name}_${shard} COMMAND ${program} --gtest_brief=1 --gtest_filter=${filter})
    set(environment ${ARGN} SOFTLANE_ISA=${isa} SOFTLANE_EXPECTED_ISA=${isa} SOFTLANE_NUM_THREADS=2
      OMP_WAIT_POLICY=passive GTEST_TOTAL_SHARDS=4 GTEST_SHARD_INDEX=${shard})
    set_tests_properties(${name}_${shard} PROPERTIES ENVIRONMENT "${environment}")
  endforeach()
endfunction()

include(CheckCXXSourceRuns)
if("avx512" IN_LIST SOFTLANE_ISAS)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512bw\"); }" HOST_HAS_AVX512)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512bf16\") || __builtin_cpu_is(\"intel\"); }"
    HOST_MULTIPLIES_PAIRS)
endif()

foreach(isa IN LISTS SOFTLANE_ISAS)
  if(NOT isa STREQUAL "avx512" OR HOST_HAS_AVX512)
    set(filter "${SOFTLANE_TEST_FILTER}")
    if(isa STREQUAL "portable" AND filter STREQUAL "*" AND "avx2" IN_LIST SOFTLANE_ISAS)
      # These check the walk's indices, which are the same source for the quicker kernels.
      set(filter *-BeyondFourBillion.*)
    endif()
    add_suite(${isa} softlane_tests ${isa} "${filter}")
    add_executable(every_exp_${isa} $<TARGET_OBJECTS:every_exp_${isa}_${isa}>)
    softlane_add_for_isa(every_exp_${isa} ${isa} "${SOFTLANE_FLAGS_${isa}}" every_exp.cpp)
    target_link_libraries(every_exp_${isa} PRIVATE softlane::ops)
    add_test(NAME exp_${isa} COMMAND every_exp_${isa} 1009)
  endif()
endforeach()

# What this CPU cannot run of AVX-512 is emulated: all of it, or only the products of bfloat16 pairs.
if("avx512" IN_LIST SOFTLANE_ISAS AND NOT HOST_MULTIPLIES_PAIRS)
  add_executable(softlane_tests_emulated avx512_emulation/processor.cpp
    ${PROJECT_SOURCE_DIR}/src/cpu/isa.cpp $<TARGET_OBJECTS:softlane_common>)
  softlane_compile_settings(softlane_tests_emulated)
  softlane_add_absent_cuda(softlane_tests_emulated)
  set(flags ${SOFTLANE_FLAGS_avx2} -O1 -fno-schedule-insns -Wno-psabi
    -isystem ${CMAKE_CURRENT_SOURCE_DIR}/avx512_emulation)
  if(HOST_HAS_AVX512)
    softlane_add_for_isa(softlane_tests_emulated avx512 "${flags};-DSOFTLANE_WITH_PAIRS"
      ${PROJECT_SOURCE_DIR}/src/cpu/kernels/product.cpp)
    target_sources(softlane_tests_emulated PRIVATE
      "$<FILTER:$<TARGET_OBJECTS:softlane_cpu_avx512>,EXCLUDE,product>")
    set(emulated_filter Contract.Multiplies*bfloat16:Contract.Heads*bfloat16:Contract.Decodes*bfloat16)
  else()
    softlane_add_kernels(softlane_tests_emulated avx512 "${flags}" -DSOFTLANE_WITH_PAIRS)
  endif()
  target_sources(softlane_tests_emulated PRIVATE $<TARGET_OBJECTS:softlane_tests_emulated_avx512>)
  target_compile_definitions(softlane_tests_emulated_avx512 PRIVATE SOFTLANE_QUICK_BUILD)
  find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h REQUIRED)
  target_include_directories(softlane_tests_emulated_avx512 SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
  target_link_libraries(softlane_tests_emulated PRIVATE test_suite ${SOFTLANE_RUNTIME_LIBRARIES})
  add_suite(avx512_emulated softlane_tests_emulated avx512 ${emulated_filter})
endif()

add_executable(allocation_test allocation_test.cpp)
softlane_compile_settings(allocation_test)
target_compile_options(allocation_test PRIVATE -O0)
target_link_libraries(allocation_test PRIVATE softlane::ops GTest::gtest GTest::gtest_main)
add_test(NAME allocation COMMAND allocation_test --gtest_brief=1)

if(TARGET softlane_c AND NOT CMAKE_CROSSCOMPILING)
  add_executable(c_api_test c_api_test.cpp)
  softlane_compile_settings(c_api_test)
  target_compile_options(c_api_test PRIVATE -O0)
  target_link_libraries(c_api_test PRIVATE softlane_c GTest::gmock GTest::gtest GTest::gtest_main)
  add_test(NAME c_api COMMAND c_api_test --gtest_brief=1)
endif()

if(SOFTLANE_USES_CUDA)
  add_subdirectory(../cuda ../cuda)
endif()
