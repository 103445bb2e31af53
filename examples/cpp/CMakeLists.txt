# A project of its own that uses an installed Fulmen. See docs/building.md.
cmake_minimum_required(VERSION 3.25)
project(attention_example LANGUAGES CXX)

find_package(fulmen 0.1 REQUIRED)

add_executable(attention_example attention.cpp)
target_link_libraries(attention_example PRIVATE fulmen::fulmen)
