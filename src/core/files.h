#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Failures to read throw InputError and failures to write RunError; both name the file.
namespace stoker {

bool path_exists(const std::string& path);
bool is_folder(const std::string& path);
bool is_regular_file(const std::string& path);

std::string join_path(std::string_view folder, std::string_view name);
std::string file_name(std::string_view path);
std::string parent_folder(std::string_view path);  // "." for a bare name

// The names in a folder, sorted bytewise.
std::vector<std::string> list_folder(const std::string& folder);

// The paths that match a shell pattern, sorted bytewise.
std::vector<std::string> expand_pattern(const std::string& pattern);

// Makes missing parents too. Throws InputError when the path cannot be a folder.
void make_folder(const std::string& path);

// A missing file is no error.
void remove_file(const std::string& path);

// $STOKER_CACHE, or stoker/ under the user's cache folder. It may not exist yet.
std::string cache_folder();

// Refuses a file of more than `max_bytes`. Pipes work too.
std::string read_file(const std::string& path, int64_t max_bytes);

// The same, decoded as TextDecoder does: UTF-8 with LF line ends, however the file was saved.
std::string read_text_file(const std::string& path, int64_t max_bytes);

// Replaces the file in one step, as AtomicFile does.
void write_file(const std::string& path, std::string_view contents);

// Throws InputError unless `path` is free, or is a file that is empty or that `is_own` accepts.
// `kind` and `flag` are for the message, as in "a trace" and "--trace".
void require_replaceable(const std::string& path, bool (*is_own)(std::string_view contents),
                         std::string_view kind, std::string_view flag);

// An open file, closed on destruction.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_;
};

// Reads a file or a pipe from start to end. "-" is standard input.
class FileReader {
 public:
  explicit FileReader(std::string path);

  // Returns less than `size` only at the end of the file.
  int64_t read(char* buffer, int64_t size);

 private:
  std::string path_;
  Descriptor file_;
};

// A whole file, mapped read-only. It holds no descriptor, so thousands may be open at once.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  const char* data() const { return bytes_.data(); }
  int64_t size() const { return static_cast<int64_t>(bytes_.size()); }

 private:
  std::string_view bytes_;
};

// Writes to `path`.partial, which commit() syncs to disk and renames. Whenever the process or the
// machine stops, `path` holds either its old contents or all of the new. Writes are unbuffered.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();  // discards what was not committed

  void write(const void* data, int64_t size) { write_at(size_, data, size); }
  void write(std::string_view text) { write(text.data(), static_cast<int64_t>(text.size())); }
  void write_at(int64_t offset, const void* data, int64_t size);
  int64_t size() const { return size_; }

  // Syncs and closes the file, leaving commit() only the rename.
  void close();
  void commit();

 private:
  std::string path_;
  std::string partial_path_;
  Descriptor file_;
  int64_t size_ = 0;
  bool committed_ = false;
};

// Keeps other processes' FolderLocks out of a folder, until destruction or the process's death.
class FolderLock {
 public:
  enum class IfBusy : uint8_t { refuse, wait };

  FolderLock(const std::string& folder, IfBusy if_busy);

 private:
  Descriptor folder_;
};

}  // namespace stoker
