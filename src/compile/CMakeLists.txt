stoker_library(compile FOLDERS . passes partition USES stoker_ir stoker_model)
