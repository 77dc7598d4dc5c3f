stoker_library(model FOLDERS . USES stoker_ir OpenMP::OpenMP_CXX)
