if(STOKER_HAS_HOPPER)
  stoker_test(gpu_gemm USES stoker_backend OpenMP::OpenMP_CXX)
  # The operands and their float64 truth are most of the suite's running time.
  set_source_files_properties(problem.cpp truth.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()
