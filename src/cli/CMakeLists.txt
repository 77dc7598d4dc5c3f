stoker_sources(sources .)
add_executable(stoker ${sources})
target_link_libraries(stoker PRIVATE stoker_llmc stoker_nvrtc CLI11::CLI11)
# Argument handling runs once, and optimising it would be much of the build's time.
target_compile_options(stoker PRIVATE -O0)
stoker_build_rules(stoker)
add_custom_command(TARGET stoker POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink stoker ${PROJECT_BINARY_DIR}/train_gpt2cu)
