stoker_test(nvrtc USES stoker_nvrtc)
