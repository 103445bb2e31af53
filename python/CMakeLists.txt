# The extension module fulmen._core.

if(NOT DEFINED Python_EXECUTABLE AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  set(Python_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python")
endif()
find_package(
  Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_core STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
fulmen_configure_target(_core)
target_link_libraries(_core PRIVATE fulmen::fulmen)

# The module's CUDA runtime must neither replace torch's nor be replaced by it.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION fulmen)
else()
  # Lets PYTHONPATH=python work. It runs on every build, so the folder built last wins, and it
  # renames because overwriting a loaded module would crash the processes that use it. The name is
  # the one Python tries first, stable ABI or not, so that no older copy hides this one.
  set(in_place "${CMAKE_CURRENT_SOURCE_DIR}/fulmen/_core.${Python_SOABI}.so")
  add_custom_target(
    fulmen_python ALL
    COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:_core>" "${in_place}.new"
    COMMAND "${CMAKE_COMMAND}" -E rename "${in_place}.new" "${in_place}"
    COMMENT "Copying the module to python/fulmen"
    VERBATIM)
  add_dependencies(fulmen_python _core)
endif()
