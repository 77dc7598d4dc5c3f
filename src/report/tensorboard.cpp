// An event file is a series of TFRecords, each holding one Event message. The few protobuf fields
// that scalars need are encoded here, which spares every build a dependency on protobuf.
#include "report/tensorboard.h"

#include <bit>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <string_view>

#include "core/error.h"
#include "core/files.h"

namespace stoker {
namespace {

static_assert(std::endian::native == std::endian::little);

// Field numbers in TensorFlow's event.proto and summary.proto.
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kEventSessionLog = 7;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueSimpleValue = 2;
constexpr int kSessionLogStatus = 1;
constexpr int kStatusStart = 1;

enum class Wire : uint8_t { varint = 0, fixed64 = 1, bytes = 2, fixed32 = 5 };

template <typename T>
std::string raw_bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, Wire wire, const std::string& contents) {
  const std::string key = varint(number << 3 | static_cast<int>(wire));
  return key + (wire == Wire::bytes ? varint(contents.size()) : "") + contents;
}

// CRC-32C, rotated and offset as TFRecords store it.
uint32_t masked_crc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78U);
  }
  return std::rotr(~crc, 15) + 0xA282EAD8U;
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

void TensorBoardLog::on_start(Trainer& trainer) {
  make_folder(folder_);
  // TensorBoard reads a folder's files in the order of their names, hence the time in the name.
  path_ = join_path(folder_, fmt::format("events.out.tfevents.{:.6f}.stoker", unix_seconds()));
  file_.open(path_, std::ios::binary);
  write_event(0, field(kEventFileVersion, Wire::bytes, "brain.Event:2"));
  // This makes it drop what earlier files hold of the steps that a resumed run will repeat.
  const std::string start = field(kSessionLogStatus, Wire::varint, varint(kStatusStart));
  write_event(trainer.state().step + 1, field(kEventSessionLog, Wire::bytes, start));
}

void TensorBoardLog::on_step(Trainer& /*trainer*/, const StepRecord& record) {
  write_scalars(record.step, figures_of(record));
}

void TensorBoardLog::on_evaluation(Trainer& /*trainer*/, const EvaluationRecord& record) {
  Figures scores;  // the step's own line has given the tokens and seconds
  for (const Figure& figure : figures_of(record)) {
    if (figure.name == "tokens" || figure.name == "seconds") continue;
    scores.add(figure.name, figure.value, figure.decimals);
  }
  write_scalars(record.step, scores);
}

void TensorBoardLog::write_scalars(int64_t step, const Figures& figures) {
  std::string summary;
  for (const Figure& figure : figures) {
    if (figure.name == "step") continue;
    const std::string number = raw_bytes(static_cast<float>(figure.value));
    summary += field(kSummaryValue, Wire::bytes,
                     field(kValueTag, Wire::bytes, figure.name) +
                         field(kValueSimpleValue, Wire::fixed32, number));
  }
  write_event(step, field(kEventSummary, Wire::bytes, summary));
}

void TensorBoardLog::write_event(int64_t step, const std::string& payload) {
  const std::string event = field(kEventWallTime, Wire::fixed64, raw_bytes(unix_seconds())) +
                            field(kEventStep, Wire::varint, varint(step)) + payload;
  const std::string length = raw_bytes<uint64_t>(event.size());
  file_ << length << raw_bytes(masked_crc(length)) << event << raw_bytes(masked_crc(event));
  if (!file_.flush()) fail_run("cannot write {}: {}", path_, std::strerror(errno));
}

}  // namespace stoker
