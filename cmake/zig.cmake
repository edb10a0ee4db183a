# A toolchain of Zig's Clang, with its own C++ library: `pip install ziglang`.
#
# It builds for this machine, or for ZIG_TARGET, such as x86_64-windows-gnu or aarch64-macos.14.0.

# The package has no program on the PATH.
if(NOT ZIG)
  find_program(ZIG_PYTHON NAMES ${Python_EXECUTABLE} python python3 REQUIRED)
  execute_process(COMMAND ${ZIG_PYTHON} -c "import ziglang; print(ziglang.__path__[0], end='')"
    OUTPUT_VARIABLE zig_folder COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${zig_folder}" zig_folder)
  find_program(ZIG zig PATHS "${zig_folder}" NO_DEFAULT_PATH REQUIRED)
endif()
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)

# Zig would otherwise use every instruction of this CPU, in all files. By default it also
# adds a sanitizer and debug information.
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -mcpu=baseline -O2 -g0)
if(ZIG_TARGET)
  list(APPEND CMAKE_CXX_COMPILER -target ${ZIG_TARGET})
  string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${ZIG_TARGET})
  if(ZIG_TARGET MATCHES windows)
    set(CMAKE_SYSTEM_NAME Windows)
  elseif(ZIG_TARGET MATCHES macos)
    set(CMAKE_SYSTEM_NAME Darwin)
  else()
    set(CMAKE_SYSTEM_NAME Linux)
  endif()
endif()

# CMake insists on these. All but the first go unused.
foreach(tool AR RANLIB RC_COMPILER INSTALL_NAME_TOOL)
  set(CMAKE_${tool} "${ZIG}" CACHE FILEPATH "")
endforeach()
set(CMAKE_USER_MAKE_RULES_OVERRIDE_CXX ${CMAKE_CURRENT_LIST_DIR}/zig-rules.cmake)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(SOFTLANE_OPENMP OFF CACHE BOOL "Zig has no OpenMP")
set(SOFTLANE_CUDA OFF CACHE STRING "nvcc cannot use Zig")
