stoker_library(compile FOLDERS . call passes partition USES stoker_ir stoker_model)
