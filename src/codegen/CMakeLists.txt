stoker_library(codegen FOLDERS . USES stoker_compile stoker_nvrtc)
