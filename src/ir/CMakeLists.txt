stoker_library(ir FOLDERS . USES stoker_core)
