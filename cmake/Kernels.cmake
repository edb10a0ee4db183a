# Compiles the one kernel source once per instruction set.

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(default_isas portable avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  set(default_isas portable neon)
else()
  set(default_isas portable)
endif()
set(SOFTLANE_ISAS "${default_isas}" CACHE STRING "The instruction sets to build kernels for")

set(SOFTLANE_BYTES_portable 16)
set(SOFTLANE_BYTES_neon 16)
set(SOFTLANE_BYTES_avx2 32)
set(SOFTLANE_BYTES_avx512 64)
set(SOFTLANE_FLAGS_avx2 -mavx2 -mfma -mf16c)
set(SOFTLANE_FLAGS_avx512 ${SOFTLANE_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(SOFTLANE_PRODUCT_FLAGS_avx512 -mavx512bf16 -DSOFTLANE_WITH_PAIRS)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC's default tuning moves vectors in 16-byte pieces, and a wider load of those then stalls.
  list(APPEND SOFTLANE_FLAGS_avx2 -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
  if(CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
    list(APPEND SOFTLANE_FLAGS_avx2 -mmove-max=256 -mstore-max=256)
    list(APPEND SOFTLANE_FLAGS_avx512 -mmove-max=512 -mstore-max=512)
  endif()
  foreach(isa avx2 avx512)
    # A string instruction takes longer to start than a struct of vectors takes to copy.
    foreach(kind memcpy memset)
      list(APPEND SOFTLANE_FLAGS_${isa} -m${kind}-strategy=vector_loop:4096:noalign,libcall:-1:noalign)
    endforeach()
    # Ordering the instructions with an eye on the registers saves spills, and 2 to 6% of the time.
    list(APPEND SOFTLANE_FLAGS_${isa} -fschedule-insns -fsched-pressure -fno-schedule-insns2)
    # Across branches, it would also run the prefetches that a plan has turned off.
    list(APPEND SOFTLANE_FLAGS_${isa} -fno-sched-interblock)
  endforeach()
endif()

# Compiles the sources that follow `flags` for `isa`, as the object library <target>_<isa>, and
# tells `target` that it is there.
function(softlane_add_for_isa target isa flags)
  if(NOT DEFINED SOFTLANE_BYTES_${isa})
    message(FATAL_ERROR "SOFTLANE_ISAS has '${isa}', but takes avx512, avx2, neon and portable")
  endif()
  set(kernels ${target}_${isa})
  add_library(${kernels} OBJECT ${ARGN})
  softlane_compile_settings(${kernels})
  target_compile_definitions(${kernels} PRIVATE SOFTLANE_ISA=${isa}
    SOFTLANE_ISA_BYTES=${SOFTLANE_BYTES_${isa}} SOFTLANE_ISA_HEADER="cpu/simd/${isa}.h")
  # Optimised in every build type: unoptimised code would call shared copies of inline functions,
  # and the linker might keep the copy that was compiled for a wider instruction set.
  target_compile_options(${kernels} PRIVATE ${SOFTLANE_KERNEL_OPTIMIZATION} ${flags})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Lanes and sums that a call does not use are left unset on purpose. -fno-tree-ter keeps the
    # four registers of a Quad interleaved, as they are written.
    target_compile_options(${kernels} PRIVATE -Wno-maybe-uninitialized -Wno-uninitialized
      -fno-tree-ter)
  endif()
  string(TOUPPER ${isa} upper)
  target_compile_definitions(${target} PRIVATE SOFTLANE_WITH_${upper})
endfunction()

# The same for the row ops' kernels, and a target that compiles src/cpu/isa.cpp. Further flags are
# for the products alone.
function(softlane_add_kernels target isa flags)
  set(sources loss_kernels.cpp softmax_kernels.cpp transfer.cpp loss_rows.cpp load_step.cpp
    selection.cpp distillation.cpp distillation_lanes.cpp kernel_set.cpp)
  list(TRANSFORM sources PREPEND ${softlane_SOURCE_DIR}/src/cpu/kernels/)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # These analyses take a sixth of the time to compile, and find nothing in vector code.
    list(APPEND flags -fno-tree-vrp -fno-tree-pta)
  endif()
  softlane_add_for_isa(${target} ${isa} "${flags}" ${sources})
  softlane_batch(${target}_${isa} 0)
  list(SUBLIST sources 0 2 large)
  set_source_files_properties(${large} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

  # A tile of a product is written in the order that needs the fewest registers.
  set(product_flags ${ARGN} $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  set_target_properties(${target}_${isa} PROPERTIES PRODUCT_FLAGS "${product_flags}")
  set(product ${softlane_SOURCE_DIR}/src/cpu/kernels/product.cpp)
  target_sources(${target}_${isa} PRIVATE ${product})
  set_source_files_properties(${product} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
    COMPILE_OPTIONS "$<GENEX_EVAL:$<TARGET_PROPERTY:PRODUCT_FLAGS>>")
endfunction()

set(SOFTLANE_KERNEL_OPTIMIZATION -O2 CACHE STRING
  "The kernels' optimisation flags: -O1 or above, unless there is one instruction set")
mark_as_advanced(SOFTLANE_KERNEL_OPTIMIZATION)
