# `cmake --install`: the binary, and the libraries and headers behind find_package(stoker).
if(SKBUILD)
  include(cmake/wheel.cmake)
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/stoker)
set(header_folder ${CMAKE_INSTALL_INCLUDEDIR}/stoker)

install(TARGETS stoker)
install(FILES ${PROJECT_BINARY_DIR}/train_gpt2cu TYPE BIN)

add_library(stoker_engine INTERFACE)
set_target_properties(stoker_engine PROPERTIES EXPORT_NAME stoker)
target_link_libraries(stoker_engine INTERFACE stoker_train)
target_compile_features(stoker_engine INTERFACE cxx_std_20)

get_property(libraries GLOBAL PROPERTY STOKER_LIBRARIES)
# A CPU build links only some of them, and building the binary alone must leave it installable.
add_dependencies(stoker ${libraries})
install(TARGETS stoker_engine ${libraries} EXPORT stoker INCLUDES DESTINATION ${header_folder})
install(EXPORT stoker NAMESPACE stoker:: FILE stoker-targets.cmake DESTINATION ${package_folder})
install(DIRECTORY src/ DESTINATION ${header_folder} FILES_MATCHING PATTERN *.h
  PATTERN cli EXCLUDE PATTERN bindings EXCLUDE)
if(STOKER_HAS_CUDA)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/generated/ DESTINATION ${header_folder})
endif()

configure_file(cmake/stoker-config.cmake.in package/stoker-config.cmake @ONLY)
write_basic_package_version_file(package/stoker-config-version.cmake
  COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})
