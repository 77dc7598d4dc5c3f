# The loop scores and reports as it goes, and those call back into it, so the three link as one.
stoker_library(train FOLDERS . ../infer ../report USES stoker_runtime stoker_formats)
