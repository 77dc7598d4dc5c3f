# These need no card, only a build that could run on an H100.
if(STOKER_HAS_HOPPER)
  stoker_test(gpu_schedules USES stoker_train)
endif()
