#include "codegen/nvrtc/compiler.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <functional>

#include "codegen/nvrtc/embedded_headers.h"
#include "codegen/nvrtc/location.h"
#include "core/arithmetic.h"
#include "core/scratch_folder.h"

namespace stoker::codegen {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

KernelSource adding(int number, int32_t architecture = 80) {
  return {fmt::format("add_{}", number),
          fmt::format("extern \"C\" __global__ void add_{0}(int* x) {{ *x += {0}; }}", number),
          architecture};
}

KernelBinary compile(const KernelSource& source) { return compile_kernels({&source, 1}).front(); }

// Sets an environment variable until the end of the scope.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ~Variable() { old_.empty() ? unsetenv(name_) : setenv(name_, old_.c_str(), 1); }

 private:
  const char* name_;
  std::string old_;
};

pid_t start_process(const std::function<bool()>& succeeds) {
  const pid_t child = fork();
  if (child == 0) _exit(succeeds() ? 0 : 1);
  return child;
}

bool ended_well(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

class Compiler : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::string missing = error_of<RunError>(find_nvrtc);
    if (!missing.empty()) GTEST_SKIP() << missing;
  }

  static std::vector<std::string> entries() {
    std::vector<std::string> paths = list_folder(kernel_cache_folder());
    for (std::string& path : paths) path = join_path(kernel_cache_folder(), path);
    return paths;
  }

  ScratchFolder scratch_;
  Variable cache_{"STOKER_CACHE", scratch_ / "cache"};
};

TEST_F(Compiler, GivesCubinsInOrderAndCompilesEqualSourcesOnce) {
  std::vector<KernelSource> sources = {adding(1), adding(22222), adding(1), adding(1, 89)};
  sources[2].name = "another name";
  const std::vector<KernelBinary> binaries = compile_kernels(sources);
  ASSERT_EQ(binaries.size(), 4);
  for (const KernelBinary& binary : binaries) {
    EXPECT_THAT(binary.code, StartsWith("\177ELF"));
    EXPECT_THAT(binary.report, AllOf(HasSubstr("registers"), HasSubstr("0 bytes spill stores")));
    EXPECT_FALSE(binary.is_ptx || binary.was_cached);
  }
  EXPECT_THAT(binaries[0].report, HasSubstr("'add_1' for 'sm_80'"));
  EXPECT_THAT(binaries[1].report, HasSubstr("'add_22222' for 'sm_80'"));
  EXPECT_EQ(binaries[2].code, binaries[0].code);
  EXPECT_THAT(binaries[3].report, HasSubstr("'add_1' for 'sm_89'"));
  EXPECT_EQ(entries().size(), 3);
}

TEST_F(Compiler, KeepsTheReportsOfKernelsCompiledAtOnceApart) {
  std::vector<KernelSource> sources;
  for (int number = 10; number < 26; ++number) sources.push_back(adding(number));
  const std::vector<KernelBinary> binaries = compile_kernels(sources);
  for (size_t own = 0; own < sources.size(); ++own) {
    for (size_t other = 0; other < sources.size(); ++other) {
      EXPECT_EQ(binaries[own].report.find(sources[other].name) != std::string::npos, own == other);
    }
  }
}

TEST_F(Compiler, ServesTheEmbeddedHeadersAndHoppersInstructions) {
  const KernelBinary binary = compile({"hopper", R"(
      #include <cstdint>
      #include "core/arithmetic.h"
      #include "core/dtype.h"
      #include "kernels/ptx/wgmma.cuh"
      static_assert(sizeof(std::uint64_t) == 8 && sizeof(int8_t) == 1 && sizeof(std::size_t) == 8);
      static_assert(stoker::size_of(stoker::DType::bf16) == stoker::ceil_div(3, 2));
      int twice(auto x) { return 2 * x; }
      extern "C" __global__ void hopper(int* x) {
        asm volatile("wgmma.fence.sync.aligned;");
        *x = twice(*x);
      })",
                                       90});
  EXPECT_THAT(binary.report, HasSubstr("'sm_90a'"));
}

TEST(EmbeddedHeaders, AreTheSourceFilesUnderTheirIncludeNames) {
  ASSERT_GT(embedded_headers().size(), 3);
  for (const auto& [name, text] : embedded_headers()) {
    const char* folder = parent_folder(name) == "." ? "src/codegen/nvrtc/stand_ins" : "src";
    EXPECT_EQ(text, read_file(join_path(folder, name), kMiB)) << name;
  }
}

TEST_F(Compiler, SeesNoFileOfTheWorkingFolder) {
  EXPECT_THAT(error_of<RunError>([] { compile({"reader", "#include \"LICENSE\"", 80}); }),
              HasSubstr("open source file \"LICENSE\""));
}

TEST_F(Compiler, GivesAnUnknownCardPtx) {
  for (const bool was_cached : {false, true}) {
    const KernelBinary binary = compile(adding(1, 990));
    EXPECT_TRUE(binary.is_ptx);
    EXPECT_EQ(binary.was_cached, was_cached);
    EXPECT_THAT(binary.code, HasSubstr(".target sm_80"));
    EXPECT_EQ(binary.code.back(), '\0');
  }
}

TEST_F(Compiler, NamesTheKernelThatDoesNotCompile) {
  const std::vector<KernelSource> sources = {adding(1), {"the gate", "int x = unknown;", 80}};
  EXPECT_THAT(error_of<RunError>([&] { compile_kernels(sources); }),
              AllOf(HasSubstr("the gate"), HasSubstr("\"unknown\" is undefined")));
}

TEST_F(Compiler, CachesTheCodeAndTheWarnings) {
  const KernelSource source{"idle", "__global__ void idle() { int unused; }", 80};
  const KernelBinary cold = compile(source);
  const KernelBinary warm = compile(source);
  EXPECT_TRUE(warm.was_cached);
  EXPECT_EQ(warm.code, cold.code);
  EXPECT_EQ(warm.report, cold.report);
  EXPECT_THAT(warm.report, HasSubstr("never referenced"));
}

// A file that starts as the library does, and that cannot be loaded.
TEST_F(Compiler, LoadsNothingWhenWarmAndTellsReleasesApart) {
  compile(adding(1));
  const MappedFile real(find_nvrtc().path);
  const std::string hollow = scratch_ / "libnvrtc.so";
  const Variable chosen("STOKER_NVRTC", hollow);
  std::string page(real.bytes().substr(0, 4096));
  const auto write_hollow = [&] {
    write_file(hollow, page);
    std::filesystem::resize_file(hollow, real.size());
  };
  write_hollow();
  EXPECT_TRUE(compile(adding(1)).was_cached);

  page[0] ^= 1;
  write_hollow();
  EXPECT_THAT(error_of<RunError>([] { compile(adding(1)); }), HasSubstr("invalid ELF header"));
}

TEST_F(Compiler, CompilesAgainUnderOtherOptions) {
  compile(adding(1));
  const Variable flags("NVRTC_APPEND_FLAGS", "-lineinfo");
  EXPECT_FALSE(compile(adding(1)).was_cached);
}

TEST_F(Compiler, ReplacesADamagedEntry) {
  const KernelBinary good = compile(adding(1));
  const std::string path = entries().front();
  const std::string whole = read_file(path, kMiB);
  compile(adding(2));
  const std::string other = entries()[entries().front() == path ? 1 : 0];

  std::vector<std::string> damaged = {"",
                                      whole.substr(0, 20),
                                      whole.substr(0, whole.size() - 1),
                                      whole + "x",
                                      std::string(whole.size(), '\0'),
                                      read_file(other, kMiB)};
  for (const size_t place : {size_t{0}, size_t{24}, size_t{39}, whole.size() / 2}) {
    damaged.push_back(whole);
    damaged.back()[place] ^= 1;
  }
  const auto expect_repair = [&] {
    const KernelBinary binary = compile(adding(1));
    EXPECT_FALSE(binary.was_cached);
    EXPECT_EQ(binary.code, good.code);
    EXPECT_TRUE(compile(adding(1)).was_cached);
  };
  for (const std::string& contents : damaged) {
    write_file(path, contents);
    expect_repair();
  }
  remove_file(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  expect_repair();
}

TEST_F(Compiler, WorksWhereTheCacheCannotBeAFolder) {
  write_file(scratch_ / "cache", "a file");
  EXPECT_THAT(compile(adding(1)).code, StartsWith("\177ELF"));
  EXPECT_FALSE(check_compiler(80).can_write_cache);
}

TEST_F(Compiler, ReadsAReadOnlyCacheThatAnotherUserFilled) {
  compile(adding(1));
  chmod(scratch_.path().c_str(), 0755);
  chmod(kernel_cache_folder().c_str(), 0555);
  // Root may write anywhere, so the reader is nobody, who may not be able to reach root's NVRTC.
  const std::string library = find_nvrtc().path;
  if (getuid() == 0 &&
      !ended_well(start_process([&] { return setuid(65534) == 0 && is_regular_file(library); }))) {
    GTEST_SKIP() << "no other user can read " << library;
  }
  EXPECT_TRUE(ended_well(start_process([] {
    if (getuid() == 0 && setuid(65534) != 0) return false;
    return compile(adding(1)).was_cached && !compile(adding(2)).code.empty() &&
           !compile(adding(2)).was_cached;
  })));
  chmod(kernel_cache_folder().c_str(), 0755);
}

TEST_F(Compiler, LeavesNothingOnAFullDisk) {
  EXPECT_TRUE(ended_well(start_process([] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit room{100, 100};
    setrlimit(RLIMIT_FSIZE, &room);
    return compile(adding(1)).code.starts_with("\177ELF");
  })));
  EXPECT_THAT(entries(), ::testing::IsEmpty());
}

TEST_F(Compiler, LetsSeveralProcessesFillTheCacheAtOnce) {
  const std::vector<KernelSource> sources = {adding(1), adding(2), adding(3), adding(4)};
  std::vector<KernelBinary> truth;
  {
    const Variable apart("STOKER_CACHE", scratch_ / "apart");
    truth = compile_kernels(sources);
  }
  const auto gets_the_truth = [&] {
    return std::ranges::equal(compile_kernels(sources), truth, {}, &KernelBinary::code,
                              &KernelBinary::code);
  };
  std::vector<pid_t> children;
  while (children.size() < 4) children.push_back(start_process(gets_the_truth));
  for (const pid_t child : children) EXPECT_TRUE(ended_well(child));
  EXPECT_EQ(entries().size(), sources.size());
  for (const KernelBinary& binary : compile_kernels(sources)) EXPECT_TRUE(binary.was_cached);
  EXPECT_TRUE(gets_the_truth());
}

TEST_F(Compiler, ChecksItself) {
  const CompilerCheck check = check_compiler(90);
  EXPECT_THAT(check.version, ::testing::MatchesRegex("1[0-9]\\.[0-9]+"));
  EXPECT_TRUE(check.knows_architecture && check.can_write_cache);
  EXPECT_FALSE(check_compiler(990).knows_architecture);
}

TEST(MissingNvrtc, SaysHowToInstallIt) {
  const Variable chosen("STOKER_NVRTC", "/no/such/libnvrtc.so.13");
  EXPECT_THAT(error_of<RunError>([] { compile(adding(1)); }),
              AllOf(HasSubstr("/no/such/"), HasSubstr("pip install nvidia-cuda-nvrtc")));
}

}  // namespace
}  // namespace stoker::codegen
