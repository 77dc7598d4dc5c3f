# What a wheel holds besides the bindings. scripts/build-wheel sets STOKER_PORTABLE.
install(TARGETS stoker RUNTIME DESTINATION stoker/bin COMPONENT python)
if(NOT STOKER_PORTABLE)
  return()
endif()

# The binary's static C++ runtime must not replace the one that shared libraries use.
target_link_options(stoker PRIVATE LINKER:--exclude-libs,ALL)

# Just what backend/cpu/blas.cpp calls, which leaves out LAPACK and its Fortran runtime. Under a
# name of its own, it cannot be mistaken for NumPy's or PyTorch's OpenBLAS.
set(functions cblas_sgemm cblas_sgemv openblas_get_parallel openblas_set_num_threads)
set(exports ${PROJECT_BINARY_DIR}/blas_exports.txt)
file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: @functions@; local: *; };" @ONLY)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
list(TRANSFORM functions PREPEND LINKER:--require-defined=)

find_library(STOKER_OPENBLAS libopenblas.a REQUIRED)
add_library(stoker_blas MODULE ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_libraries(stoker_blas PRIVATE ${STOKER_OPENBLAS} Threads::Threads)
target_link_options(stoker_blas PRIVATE ${functions} LINKER:--version-script=${exports}
  LINKER:--no-undefined LINKER:-z,noexecstack)
add_dependencies(stoker stoker_blas)
install(TARGETS stoker_blas LIBRARY DESTINATION stoker/bin COMPONENT python)
