pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET GLOBAL libxxhash)
stoker_library(core FOLDERS . USES fmt::fmt Threads::Threads PkgConfig::xxhash nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_include_directories(stoker_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS STOKER_VERSION="${PROJECT_VERSION}")
if(NOT STOKER_PORTABLE)
  set(toolkit_folder ${CUDAToolkit_LIBRARY_DIR})
endif()
set_source_files_properties(nvidia_library.cpp PROPERTIES COMPILE_DEFINITIONS
  "STOKER_TOOLKIT_FOLDER=\"${toolkit_folder}\";STOKER_TOOLKIT_MAJOR=\"${CUDAToolkit_VERSION_MAJOR}\"")
