stoker_library(kernel_needs FOLDERS needs USES stoker_core)
if(NOT STOKER_HAS_CUDA)
  return()
endif()

stoker_library(kernels FOLDERS . vendor portable portable/attention portable/ops
  USES stoker_kernel_needs CUDA::cudart_static)
stoker_device_code(stoker_kernels ${STOKER_GENCODE})
include(${PROJECT_SOURCE_DIR}/cmake/cudnn.cmake)
configure_file(build_info.h.in ${PROJECT_BINARY_DIR}/generated/kernels/build_info.h)
target_include_directories(stoker_kernels PUBLIC
  $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/generated>)

stoker_sources(hopper_sources sm90 sm90/attention sm90/gemm)
if(STOKER_HAS_HOPPER AND hopper_sources)
  stoker_library(kernels_sm90 FOLDERS sm90 sm90/attention sm90/gemm USES stoker_kernels)
  stoker_device_code(stoker_kernels_sm90 -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(stoker_kernels INTERFACE stoker_kernels_sm90)
endif()
