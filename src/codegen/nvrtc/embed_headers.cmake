# Writes OUTPUT, which defines embedded_headers(). HEADERS are named by their paths under ROOT,
# and the stand-ins for standard headers by their bare names.
set(entries)
foreach(header IN LISTS HEADERS)
  file(RELATIVE_PATH name "${ROOT}" "${header}")
  string(REPLACE "codegen/nvrtc/stand_ins/" "" name "${name}")
  file(READ "${header}" bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND entries "      {\"${name}\", \"${bytes}\"},\n")
endforeach()

file(WRITE "${OUTPUT}" "#include \"codegen/nvrtc/embedded_headers.h\"

std::span<const stoker::codegen::EmbeddedHeader> stoker::codegen::embedded_headers() {
  static constexpr EmbeddedHeader kHeaders[] = {
${entries}  };
  return kHeaders;
}
")
