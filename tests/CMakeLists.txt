# Two executables that need only libc and libstdc++, so they can be copied to a machine with a GPU.

fulmen_find_googletest()

# Adds the executable `target` from the files that match the patterns after it.
function(fulmen_add_tests target)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${target} ${sources})
  fulmen_configure_target(${target})
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${target} PRIVATE fulmen::fulmen GTest::gmock GTest::gtest_main)
  add_test(NAME ${target} COMMAND ${target})
endfunction()

fulmen_add_tests(fulmen_tests cpp/*.cpp)
target_include_directories(fulmen_tests SYSTEM PRIVATE "${FULMEN_HIGHWAY_INCLUDE_DIR}")

if(FULMEN_HAS_SM90)
  fulmen_add_tests(fulmen_cuda_tests cuda/*.cu cuda/*.cpp)
  fulmen_configure_cuda_target(fulmen_cuda_tests "${FULMEN_SM90_GENCODE}")
endif()
