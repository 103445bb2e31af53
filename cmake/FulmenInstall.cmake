# Installs the headers, the static libraries and the package that find_package(fulmen) reads.

include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/fulmen")
get_property(layers GLOBAL PROPERTY FULMEN_LAYERS)

install(DIRECTORY include/fulmen TYPE INCLUDE)
install(TARGETS fulmen ${layers} EXPORT fulmen-targets)
install(EXPORT fulmen-targets NAMESPACE fulmen:: DESTINATION "${package_dir}")

configure_package_config_file(cmake/fulmen-config.cmake.in package/fulmen-config.cmake
                              INSTALL_DESTINATION "${package_dir}")
# A project that asks for an earlier version, as examples/cpp does, builds with this one.
write_basic_package_version_file(package/fulmen-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${package_dir}")
