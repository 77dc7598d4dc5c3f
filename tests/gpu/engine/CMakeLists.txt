stoker_test(gpu_engine USES stoker_train)
# These files loop over every element of large tensors.
set_source_files_properties(engine_test.cpp lockstep.cpp PROPERTIES COMPILE_OPTIONS -O1)

add_executable(ideas_benchmark ${PROJECT_SOURCE_DIR}/bench/ideas.cpp)
target_include_directories(ideas_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(ideas_benchmark PRIVATE stoker_train)
stoker_build_rules(ideas_benchmark)
