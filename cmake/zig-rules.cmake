# For zig.cmake. CMake reads this after its own rules for the platform.
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
# Zig makes no bundles, and a dynamic library loads just as well.
string(REPLACE -bundle -dynamiclib CMAKE_SHARED_MODULE_CREATE_C_FLAGS "${CMAKE_SHARED_MODULE_CREATE_C_FLAGS}")
string(REPLACE -bundle -dynamiclib CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS "${CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS}")
