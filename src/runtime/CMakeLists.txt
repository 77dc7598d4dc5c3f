stoker_library(runtime FOLDERS . check USES stoker_backend stoker_nvrtc stoker_ranks stoker_optim)
