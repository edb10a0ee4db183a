# The CMake package: find_package(softlane), then softlane::ops or softlane::softlane.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/softlane)
configure_package_config_file(cmake/softlane-config.cmake.in softlane-config.cmake
  INSTALL_DESTINATION ${package_dir})
# A later release runs the programs of every earlier one.
write_basic_package_version_file(softlane-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS softlane softlane_ops EXPORT softlane-targets COMPONENT cpp)
install(DIRECTORY include/softlane TYPE INCLUDE COMPONENT cpp)
install(EXPORT softlane-targets NAMESPACE softlane:: DESTINATION ${package_dir} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/softlane-config.cmake
              ${PROJECT_BINARY_DIR}/softlane-config-version.cmake
  DESTINATION ${package_dir} COMPONENT cpp)
