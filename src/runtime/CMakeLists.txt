stoker_library(runtime FOLDERS . USES stoker_backend stoker_ranks stoker_optim)
