pkg_check_modules(text_libraries REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8 libutf8proc libzstd zlib
  simdjson)
stoker_library(data FOLDERS . tokenizer prepare USES stoker_core)
target_link_libraries(stoker_data PRIVATE PkgConfig::text_libraries tomlplusplus::tomlplusplus)
# A mixture is read once, and optimising the TOML parser would only slow the build.
set_source_files_properties(mixture_plan.cpp PROPERTIES COMPILE_OPTIONS -O0)
