#include "core/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>

#include "core/error.h"
#include "core/process.h"
#include "core/text.h"

namespace stoker {
namespace {

mode_t type_of(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? status.st_mode & S_IFMT : 0;
}

[[noreturn]] void fail_reading(const std::string& path) {
  if (errno == ENOENT) fail_input("{} does not exist; check the path", path);
  if (errno == EISDIR) fail_input("{} is a folder, and a file is needed", path);
  fail_input("cannot read {}: {}", path, std::strerror(errno));
}

[[noreturn]] void fail_writing(const std::string& path) {
  if (errno == ENOSPC || errno == EDQUOT) {
    fail_run("cannot write {}: the disk is full; free some space and run again", path);
  }
  if (errno == EFBIG) {
    fail_run("cannot write {}: it is over the limit on file size; raise that with ulimit -f", path);
  }
  fail_run("cannot write {}: {}", path, std::strerror(errno));
}

Descriptor open_to_read(const std::string& path, int flags = 0) {
  const int number = open(path.c_str(), O_RDONLY | O_CLOEXEC | flags);
  if (number < 0) fail_reading(path);
  return Descriptor(number);
}

// EINVAL is a file system that has no way to sync.
void sync_to_disk(const Descriptor& file, const std::string& path) {
  if (fsync(file.number()) != 0 && errno != EINVAL) fail_writing(path);
}

}  // namespace

bool path_exists(const std::string& path) { return type_of(path) != 0; }
bool is_folder(const std::string& path) { return type_of(path) == S_IFDIR; }
bool is_regular_file(const std::string& path) { return type_of(path) == S_IFREG; }

std::string join_path(std::string_view folder, std::string_view name) {
  return fmt::format("{}{}{}", folder, folder.empty() || folder.ends_with('/') ? "" : "/", name);
}

std::string file_name(std::string_view path) {
  while (path.ends_with('/')) path.remove_suffix(1);
  return std::string(path.substr(path.rfind('/') + 1));
}

std::string parent_folder(std::string_view path) {
  while (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(path.substr(0, std::max<size_t>(slash, 1)));
}

std::vector<std::string> list_folder(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> entries(opendir(folder.c_str()), closedir);
  if (!entries) fail_reading(folder);
  std::vector<std::string> names;
  while (const dirent* entry = readdir(entries.get())) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  std::sort(names.begin(), names.end());
  return names;
}

void make_folder(const std::string& path) {
  if (is_folder(path)) return;
  make_folder(parent_folder(path));
  if (mkdir(path.c_str(), 0777) == 0) return;
  if (errno == EEXIST) {
    if (is_folder(path)) return;  // another process has just made it
    fail_input("{} is a file, and a folder is needed; pick another", path);
  }
  if (errno == ENOSPC || errno == EDQUOT) fail_writing(path);
  fail_input("cannot make the folder {}: {}", path, std::strerror(errno));
}

void remove_file(const std::string& path) {
  if (unlink(path.c_str()) != 0 && errno != ENOENT) {
    fail_run("cannot remove {}: {}", path, std::strerror(errno));
  }
}

std::string cache_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return expand_home(value == nullptr ? "" : value);
  };
  if (auto folder = variable("STOKER_CACHE"); !folder.empty()) return folder;
  if (auto folder = variable("XDG_CACHE_HOME"); !folder.empty()) return join_path(folder, "stoker");
  return join_path(variable("HOME"), ".cache/stoker");
}

std::string read_file(const std::string& path, int64_t max_bytes) {
  constexpr int64_t kStep = 1 << 16;
  const auto check_size = [&](int64_t size) {
    if (size <= max_bytes) return;
    fail_input("{} is over the limit of {} bytes for a file of its kind; check the path", path,
               max_bytes);
  };
  if (struct stat status{}; stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
    check_size(status.st_size);
  }
  FileReader reader(path);
  std::string contents;
  for (int64_t size = 0;;) {
    contents.resize(size + kStep);
    const int64_t got = reader.read(contents.data() + size, kStep);
    check_size(size += got);
    if (got < kStep) {
      contents.resize(size);
      return contents;
    }
  }
}

std::string read_text_file(const std::string& path, int64_t max_bytes) {
  return decode_text(read_file(path, max_bytes));
}

void write_file(const std::string& path, std::string_view contents) {
  AtomicFile file(path);
  file.write(contents);
  file.commit();
}

void require_replaceable(const std::string& path, bool (*is_own)(std::string_view contents),
                         std::string_view kind, std::string_view flag) {
  if (!path_exists(path)) return;
  if (is_regular_file(path)) {
    const MappedFile file(path);
    if (file.size() == 0 || is_own(file.bytes())) return;
  }
  fail_input("{} exists and is not {}; move it, or pick another {}", path, kind, flag);
}

Descriptor::Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

FileReader::FileReader(std::string path)
    : path_(std::move(path)),
      file_(path_ == "-" ? Descriptor(dup(STDIN_FILENO)) : open_to_read(path_)) {}

int64_t FileReader::read(char* buffer, int64_t size) {
  int64_t done = 0;
  while (done < size) {
    const ssize_t got = ::read(file_.number(), buffer + done, size - done);
    if (got == 0) break;
    if (got > 0) done += got;
    if (got < 0 && errno != EINTR) fail_reading(path_);
  }
  return done;
}

MappedFile::MappedFile(const std::string& path) {
  const Descriptor file = open_to_read(path, O_NONBLOCK);
  struct stat status{};
  if (fstat(file.number(), &status) != 0) fail_reading(path);
  if (!S_ISREG(status.st_mode)) fail_input("{} is a folder or a pipe, and a file is needed", path);
  if (status.st_size == 0) return;
  void* address = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address == MAP_FAILED) fail_reading(path);
  bytes_ = {static_cast<const char*>(address), static_cast<size_t>(status.st_size)};
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

AtomicFile::AtomicFile(std::string path)
    : path_(std::move(path)),
      partial_path_(path_ + ".partial"),
      file_(open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (file_.number() < 0) fail_writing(path_);
}

AtomicFile::~AtomicFile() {
  if (!committed_) unlink(partial_path_.c_str());
}

void AtomicFile::write_at(int64_t offset, const void* data, int64_t size) {
  for (int64_t done = 0; done < size;) {
    const ssize_t put =
        pwrite(file_.number(), static_cast<const char*>(data) + done, size - done, offset + done);
    if (put > 0) done += put;
    if (put < 0 && errno != EINTR) fail_writing(path_);
  }
  size_ = std::max(size_, offset + size);
}

void AtomicFile::close() {
  if (file_.number() < 0) return;
  sync_to_disk(file_, path_);
  file_ = Descriptor();
}

void AtomicFile::commit() {
  close();
  if (rename(partial_path_.c_str(), path_.c_str()) != 0) fail_writing(path_);
  committed_ = true;
  sync_to_disk(open_to_read(parent_folder(path_)), path_);
}

FolderLock::FolderLock(const std::string& folder, IfBusy if_busy) : folder_(open_to_read(folder)) {
  const int operation = LOCK_EX | (if_busy == IfBusy::refuse ? LOCK_NB : 0);
  while (flock(folder_.number(), operation) != 0) {
    if (errno == EWOULDBLOCK) {
      fail_input("another process is writing to {}; wait for it or pick another folder", folder);
    }
    if (errno != EINTR) return;  // some network file systems have no locks
  }
}

}  // namespace stoker
