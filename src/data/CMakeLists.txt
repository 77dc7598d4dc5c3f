pkg_check_modules(text_libraries REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8 libutf8proc libzstd zlib
  simdjson)
stoker_library(data FOLDERS . tokenizer prepare USES stoker_core)
target_link_libraries(stoker_data PRIVATE PkgConfig::text_libraries)
