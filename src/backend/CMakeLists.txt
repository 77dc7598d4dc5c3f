stoker_library(backend FOLDERS . cpu gpu_plan
  USES stoker_codegen stoker_kernel_needs OpenMP::OpenMP_CXX)
if(STOKER_HAS_CUDA)
  stoker_sources(cuda_sources cuda)
  target_sources(stoker_backend PRIVATE ${cuda_sources})
  target_link_libraries(stoker_backend PUBLIC stoker_kernels)
  set_source_files_properties(open_device.cpp PROPERTIES COMPILE_DEFINITIONS STOKER_HAS_CUDA)
else()
  target_sources(stoker_backend PRIVATE no_cuda/gpu_tools.cpp)
endif()

# These flags let sums and selects be vectorised. NaN and infinity keep their meaning.
stoker_sources(cpu_sources cpu)
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS
  "$<$<CONFIG:Release>:-O3>;-fassociative-math;-fno-signed-zeros;-fno-trapping-math;-fno-math-errno")
set_property(SOURCE cpu/scalar_ops.cpp APPEND PROPERTY COMPILE_OPTIONS -funroll-loops)
if(STOKER_PORTABLE)
  set_source_files_properties(cpu/blas.cpp PROPERTIES COMPILE_DEFINITIONS STOKER_PORTABLE)
endif()
