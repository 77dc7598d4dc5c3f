# Finds Python and nanobind. Sets nanobind_FOUND; a wheel cannot do without them.
if(SKBUILD)
  set(need REQUIRED)
else()
  set(need QUIET)
  find_program(Python_EXECUTABLE NAMES python3 python NAMES_PER_DIR
    HINTS ENV STOKER_VENV ENV VIRTUAL_ENV ${PROJECT_SOURCE_DIR}/.venv PATH_SUFFIXES bin)
endif()

find_package(Python 3.11 ${need} COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG ${need} HINTS ${nanobind_folder})
endif()
if(NOT nanobind_FOUND)
  message(STATUS "stoker: no Python module; it needs Python's headers and `pip install nanobind`")
endif()
