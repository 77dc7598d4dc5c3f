# What a generated kernel may include, under src/. A pattern covers the folders below it too.
set(patterns
  core/arithmetic.h
  core/dtype.h
  kernels/generated/*
  kernels/ptx/*.cuh
  kernels/sm90/*.cuh
  kernels/sm90/attention/layout.h
  kernels/sm90/gemm/tiles.h
  codegen/nvrtc/stand_ins/*)

list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/src/)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${patterns})
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DHEADERS=${headers}"
    -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_SOURCE_DIR}/embed_headers.cmake
  DEPENDS ${headers} embed_headers.cmake
  COMMENT "Embedding the kernels' headers" VERBATIM)

stoker_library(nvrtc FOLDERS . USES stoker_core)
target_sources(stoker_nvrtc PRIVATE ${embedded})
