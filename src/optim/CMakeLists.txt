stoker_library(optim FOLDERS . USES stoker_compile)
