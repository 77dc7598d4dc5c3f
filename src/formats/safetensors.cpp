#include "formats/safetensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/arithmetic.h"
#include "core/checksum.h"
#include "core/dtype.h"
#include "core/error.h"
#include "formats/json_view.h"

namespace stoker {
namespace {

constexpr int64_t kWordBytes = 8;  // of the header's length, and of the checksum

// How a header with Seal::metadata starts. The digits that follow cover the header's length and
// every byte after them.
constexpr std::string_view kSealedStart = R"({"__metadata__": {"stoker.checksum": ")";
constexpr size_t kDigitsAt = kWordBytes + kSealedStart.size();
constexpr size_t kDigits = 16;

template <typename T>
T load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

int64_t element_bytes(const std::string& dtype) {
  static const std::map<std::string, int64_t> sizes = {
      {"F64", 8}, {"I64", 8},  {"U64", 8},     {"F32", 4},     {"I32", 4},
      {"U32", 4}, {"BF16", 2}, {"F16", 2},     {"I16", 2},     {"U16", 2},
      {"I8", 1},  {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U8", 1}};
  const auto found = sizes.find(dtype);
  return found == sizes.end() ? 0 : found->second;
}

// Any entry that is not a size becomes -1.
std::vector<int64_t> sizes_in(const JsonView& array) {
  std::vector<int64_t> sizes;
  for (const JsonView& element : array.elements()) sizes.push_back(element.integer().value_or(-1));
  return sizes;
}

StoredTensor parse_tensor(const JsonView& entry, std::string_view body, const std::string& name) {
  StoredTensor tensor{entry["dtype"].text().value_or(""), sizes_in(entry["shape"])};
  int64_t bytes = element_bytes(tensor.dtype);
  if (bytes == 0) fail_input("{} has the unknown type '{:.20}'", name, tensor.dtype);
  bool valid =
      entry["shape"].is_array() && tensor.shape.size() <= SafetensorsIndex::kMostDimensions;
  for (const int64_t length : tensor.shape) {
    valid = valid && length >= 0 && !__builtin_mul_overflow(bytes, length, &bytes);
  }
  const std::vector<int64_t> range = sizes_in(entry["data_offsets"]);
  if (!valid || range.size() != 2 || range[0] < 0 || range[1] < range[0] ||
      range[1] - range[0] != bytes) {
    fail_input("{} has a shape and offsets that do not agree; the file is damaged", name);
  }
  if (range[1] > std::ssize(body)) {
    fail_input("{} ends {} bytes past the end of the file, which was cut short; copy it again",
               name, range[1] - std::ssize(body));
  }
  tensor.bytes = body.substr(range[0], bytes);
  return tensor;
}

float half_to_float(uint16_t bits) {
  const int exponent = (bits >> 10) & 0x1F;
  const int mantissa = bits & 0x3FF;
  float magnitude = exponent == 0 ? std::ldexp(static_cast<float>(mantissa), -24)
                                  : std::ldexp(static_cast<float>(mantissa + 0x400), exponent - 25);
  if (exponent == 0x1F) {
    magnitude = mantissa == 0 ? std::numeric_limits<float>::infinity()
                              : std::numeric_limits<float>::quiet_NaN();
  }
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

template <typename T, typename Convert>
std::vector<float> converted(std::string_view bytes, Convert convert) {
  std::vector<float> values(bytes.size() / sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) values[i] = convert(load<T>(&bytes[i * sizeof(T)]));
  return values;
}

std::string header_for(const std::vector<TensorShape>& tensors, const Metadata& metadata,
                       Seal seal) {
  JsonObject notes;
  if (seal == Seal::metadata) notes.add("stoker.checksum", std::string(kDigits, '0'));
  for (const auto& [name, text] : metadata) notes.add(name, text);
  JsonObject header;
  header.add("__metadata__", notes);

  int64_t offset = 0;
  const auto describe = [&](const TensorShape& tensor, const std::string& dtype) {
    int64_t bytes = element_bytes(dtype);
    for (const int64_t length : tensor.shape) bytes *= length;
    header.add(tensor.name, JsonObject()
                                .add("dtype", dtype)
                                .add("shape", tensor.shape)
                                .add("data_offsets", std::vector{offset, offset + bytes}));
    offset += bytes;
  };
  for (const TensorShape& tensor : tensors) describe(tensor, "F32");
  if (seal == Seal::checksum) describe({"checksum", {kWordBytes}}, "U8");

  std::string text = header.line();
  text.resize(round_up(std::ssize(text), kWordBytes), ' ');
  return text;
}

}  // namespace

SafetensorsIndex parse_safetensors(std::string_view file, const std::string& name) {
  if (std::ssize(file) <= kWordBytes || file[kWordBytes] != '{') {
    fail_input("{} is not a safetensors file; check the path, and that it was copied whole", name);
  }
  const auto header_bytes = load<uint64_t>(file.data());
  if (header_bytes > SafetensorsIndex::kMostHeaderBytes) {
    fail_input("{} claims a header of {} bytes, over the limit of {}; the file is damaged", name,
               header_bytes, SafetensorsIndex::kMostHeaderBytes);
  }
  if (header_bytes > file.size() - kWordBytes) {
    fail_input("{} ends inside its header, so it was cut short; copy it again", name);
  }
  const JsonView header = JsonView::parse(file.substr(kWordBytes, header_bytes), name);
  const std::string_view body = file.substr(kWordBytes + header_bytes);

  SafetensorsIndex index;
  for (const auto& [tensor, entry] : header.members()) {
    if (tensor == "__metadata__") continue;
    index.tensors[tensor] = parse_tensor(entry, body, fmt::format("{}: {:.100}", name, tensor));
  }
  for (const auto& [key, value] : header["__metadata__"].members()) {
    if (const auto text = value.text()) index.metadata[key] = *text;
  }
  return index;
}

std::vector<float> to_floats(const StoredTensor& tensor, const std::string& name) {
  const auto narrow = [](auto value) { return static_cast<float>(value); };
  if (tensor.dtype == "F32") return converted<float>(tensor.bytes, narrow);
  if (tensor.dtype == "F64") return converted<double>(tensor.bytes, narrow);
  if (tensor.dtype == "BF16") return converted<uint16_t>(tensor.bytes, bf16_to_float);
  if (tensor.dtype == "F16") return converted<uint16_t>(tensor.bytes, half_to_float);
  fail_input("{} is {}; save it as F32, BF16, F16 or F64", name, tensor.dtype);
}

bool all_finite(std::span<const float> values) {
  return std::all_of(values.begin(), values.end(),
                     [](float value) { return std::isfinite(value); });
}

std::string shape_text(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t length : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", length);
  return "(" + text + ")";
}

void write_safetensors(const std::string& path, const std::vector<TensorShape>& tensors,
                       const TensorSource& source, const Metadata& metadata, Seal seal) {
  AtomicFile file(path);
  Checksum sum;
  const auto write = [&](const void* data, size_t size, size_t unsummed = 0) {
    sum.add(static_cast<const char*>(data) + unsummed, static_cast<int64_t>(size - unsummed));
    file.write(data, static_cast<int64_t>(size));
  };
  const std::string header = header_for(tensors, metadata, seal);
  const uint64_t header_bytes = header.size();
  write(&header_bytes, kWordBytes);
  write(header.data(), header.size(), seal == Seal::metadata ? kSealedStart.size() + kDigits : 0);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::span<const float> values = source(i);
    write(values.data(), values.size_bytes());
  }
  const uint64_t value = sum.value();
  if (seal == Seal::checksum) {
    file.write(&value, kWordBytes);
  } else {
    file.write_at(kDigitsAt, to_hex(value).data(), kDigits);
  }
  file.commit();
}

bool metadata_seal_is_intact(std::string_view file) {
  if (file.size() < kDigitsAt + kDigits || !file.substr(kWordBytes).starts_with(kSealedStart)) {
    return true;
  }
  Checksum sum;
  sum.add(file.substr(0, kWordBytes));
  sum.add(file.substr(kDigitsAt + kDigits));
  return to_hex(sum.value()) == file.substr(kDigitsAt, kDigits);
}

void require_undamaged(std::string_view file, const std::string& path) {
  if (metadata_seal_is_intact(file)) return;
  fail_input(
      "{} is damaged: its checksum does not match. Copy it again, or repeat the train or export "
      "command that wrote it",
      path);
}

bool seal_is_intact(std::string_view file) {
  if (std::ssize(file) < kWordBytes) return false;
  const size_t sealed = file.size() - kWordBytes;
  return checksum(file.substr(0, sealed)) == load<uint64_t>(&file[sealed]);
}

}  // namespace stoker
