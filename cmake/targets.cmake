# stoker_sources(VAR FOLDER...) lists the sources directly inside each folder.
function(stoker_sources var)
  set(patterns)
  foreach(folder ${ARGN})
    list(APPEND patterns ${folder}/*.cpp ${folder}/*.cu)
  endforeach()
  file(GLOB found CONFIGURE_DEPENDS ${patterns})
  set(${var} ${found} PARENT_SCOPE)
  list(FILTER found INCLUDE REGEX "\\.cpp$")
  foreach(source ${found})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# With CMAKE_UNITY_BUILD, each folder compiles as one file, in a third of the time. So the names
# that a source keeps to itself must differ within a folder.
function(stoker_build_rules target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)
  if(STOKER_WERROR)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:CXX>:-Werror>
      $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
  endif()
endfunction()

# stoker_library(NAME FOLDERS ... USES ...) builds stoker_NAME from the folders' sources.
function(stoker_library name)
  cmake_parse_arguments(arg "" "" "FOLDERS;USES" ${ARGN})
  stoker_sources(sources ${arg_FOLDERS})
  add_library(stoker_${name} STATIC ${sources})
  target_link_libraries(stoker_${name} PUBLIC ${arg_USES})
  stoker_build_rules(stoker_${name})
  set_property(GLOBAL APPEND PROPERTY STOKER_LIBRARIES stoker_${name})
endfunction()

# stoker_test(NAME USES ...) builds NAME_tests from the current folder's sources.
function(stoker_test name)
  cmake_parse_arguments(arg "" "" "USES" ${ARGN})
  stoker_sources(sources .)
  add_executable(${name}_tests ${sources})
  target_include_directories(${name}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_tests PRIVATE ${arg_USES} GTest::gmock GTest::gtest_main)
  # Test macros are slow to optimise, and the code under test is optimised already.
  target_compile_options(${name}_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  stoker_build_rules(${name}_tests)
  add_test(NAME ${name} COMMAND ${name}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
