# libsoftlane_c: the ops behind softlane/c_api.h, and nothing else, in one shared library.
add_library(softlane_c SHARED c_api.cpp)
softlane_compile_settings(softlane_c)
target_link_libraries(softlane_c PRIVATE softlane::ops)
target_include_directories(softlane_c PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(softlane_c PRIVATE
  $<$<PLATFORM_ID:Linux>:LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map>)
set_target_properties(softlane_c PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# Its paths are relative to the file, so the prefix may be chosen at install time.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(softlane.pc.in softlane.pc @ONLY)
install(TARGETS softlane_c COMPONENT cpp)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/softlane.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT cpp)
