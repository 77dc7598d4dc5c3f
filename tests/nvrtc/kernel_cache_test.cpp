#include "codegen/nvrtc/kernel_cache.h"

#include <gtest/gtest.h>

#include <filesystem>

#include "core/checksum.h"
#include "core/scratch_folder.h"

namespace stoker::codegen {
namespace {

TEST(KernelCache, PruningKeepsWhatWasUsedLastAndOtherFiles) {
  constexpr int64_t kEntryBytes = 4096;
  const ScratchFolder folder;
  const KernelCache cache(folder.path());
  const auto age = [&](const std::string& name, int days) {
    std::filesystem::last_write_time(
        folder / name, std::filesystem::file_time_type::clock::now() - std::chrono::days(days));
  };
  for (int key = 0; key < 8; ++key) {
    ASSERT_TRUE(cache.store(key, {"code"}));
    age(to_hex(key) + ".kernel", 10 - key);
  }
  const std::string left_by_a_crash = to_hex(9) + ".kernel.1f.partial";
  for (const std::string& name : {left_by_a_crash, std::string("my.kernel")}) {
    write_file(folder / name, "text");
    age(name, 100);
  }

  cache.prune(9 * kEntryBytes);
  EXPECT_EQ(list_folder(folder.path()).size(), 10);

  ASSERT_TRUE(cache.load(0));
  cache.prune(4 * kEntryBytes);
  EXPECT_EQ(list_folder(folder.path()),
            (std::vector<std::string>{to_hex(0) + ".kernel", to_hex(6) + ".kernel",
                                      to_hex(7) + ".kernel", "my.kernel"}));
  KernelCache(folder / "missing").prune(0);
}

}  // namespace
}  // namespace stoker::codegen
