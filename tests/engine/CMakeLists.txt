stoker_test(engine USES stoker_train)
set_source_files_properties(evaluator.cpp PROPERTIES COMPILE_OPTIONS -O2)
