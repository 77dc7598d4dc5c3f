# A project of its own, as libFuzzer needs clang and the parsers need neither OpenMP nor CUDA.
# Each source file in tests/fuzz/ is one target.
cmake_minimum_required(VERSION 3.22)
project(stoker_fuzz VERSION 0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_UNITY_BUILD ON)
add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS
  -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(tomlplusplus REQUIRED)
add_library(OpenMP::OpenMP_CXX INTERFACE IMPORTED)

set(root ${PROJECT_SOURCE_DIR}/../../..)
include(${root}/cmake/targets.cmake)
include_directories(${root}/src)
foreach(part core data ir model config formats)
  add_subdirectory(${root}/src/${part} ${part})
endforeach()

file(GLOB sources CONFIGURE_DEPENDS ../*.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE stoker_formats)
endforeach()
