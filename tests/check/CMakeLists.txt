stoker_test(check USES stoker_train)
