find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
# nanobind counts on Python.h for this header, which the stable ABI leaves out.
add_compile_options("SHELL:-include cstdio")
nanobind_add_module(_native NOMINSIZE STABLE_ABI NB_SUPPRESS_WARNINGS
  arguments.cpp array.cpp array_functions.cpp call.cpp capsules.cpp decoding_head.cpp
  distillation_functions.cpp head_functions.cpp module.cpp sampling_functions.cpp
  tensor_arguments.cpp tensor_class.cpp tensor_exchange.cpp tensor_functions.cpp
  torch_abi.cpp torch_calls.cpp torch_heads.cpp torch_overrides.cpp
  torch_small_calls.cpp torch_storage.cpp)
softlane_compile_settings(_native)
softlane_batch(_native 6)
target_link_libraries(_native PRIVATE softlane::softlane Python::NumPy)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(_native PRIVATE thread_exit.cpp)
  target_link_options(_native PRIVATE LINKER:--wrap=__gxx_personality_v0)
endif()
softlane_hide_libraries(_native)
if(APPLE AND ZIG)
  # Zig's linker cannot read nanobind's list of Python's symbols, and needs none.
  get_target_property(options _native LINK_OPTIONS)
  list(FILTER options EXCLUDE REGEX "^-Wl,@")
  set_target_properties(_native PROPERTIES LINK_OPTIONS "${options}")
endif()
install(TARGETS _native DESTINATION softlane COMPONENT python)
target_compile_definitions(_native PRIVATE
  SOFTLANE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  SOFTLANE_HAS_OPENMP=$<BOOL:${SOFTLANE_USES_OPENMP}>)

# A wheel carries GNU OpenMP under its usual name, so that it and PyTorch share the copy that loads
# first. auditwheel would rename it, and the idle threads of two runtimes spin in each other's way.
if(SKBUILD AND SOFTLANE_USES_OPENMP AND OpenMP_gomp_LIBRARY MATCHES "\\.so$")
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} runtime)
  install(PROGRAMS ${runtime} DESTINATION softlane RENAME libgomp.so.1 COMPONENT python)
  set_property(TARGET _native APPEND PROPERTY INSTALL_RPATH $ORIGIN)
  if(TARGET softlane_onnxruntime)
    set_property(TARGET softlane_onnxruntime APPEND PROPERTY INSTALL_RPATH $ORIGIN)
  endif()
endif()
