#include "core/build_id.h"

#include <dlfcn.h>
#include <elf.h>
#include <fmt/core.h>

#include <span>

#include "core/arithmetic.h"

namespace stoker {

std::string build_id() {
  Dl_info own{};
  if (dladdr(reinterpret_cast<void*>(&build_id), &own) == 0) return {};
  const auto* file = static_cast<const unsigned char*>(own.dli_fbase);
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(file);
  const std::span segments(reinterpret_cast<const Elf64_Phdr*>(file + header->e_phoff),
                           header->e_phnum);
  const Elf64_Addr origin = header->e_type == ET_DYN ? 0 : reinterpret_cast<Elf64_Addr>(file);
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type != PT_NOTE) continue;
    const unsigned char* start = file + (segment.p_vaddr - origin);
    for (const unsigned char* at = start; at < start + segment.p_memsz;) {
      const auto* note = reinterpret_cast<const Elf64_Nhdr*>(at);
      const std::span contents(at + sizeof(*note) + round_up(note->n_namesz, 4), note->n_descsz);
      at = contents.data() + round_up(note->n_descsz, 4);
      if (note->n_type != NT_GNU_BUILD_ID) continue;
      std::string digits;
      for (const unsigned char byte : contents) digits += fmt::format("{:02x}", byte);
      return digits;
    }
  }
  return {};
}

}  // namespace stoker
