#include "train/checkpoint.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "config/settings.h"
#include "core/error.h"
#include "core/log.h"
#include "formats/json_view.h"
#include "train/upload_markers.h"

namespace stoker {
namespace {

constexpr const char* kStateKey = "stoker.checkpoint";
constexpr const char* kConfigKey = "stoker.config";
constexpr const char* kFp8Scale = "fp8_scale.";

std::string state_json(const CheckpointNotes& notes) {
  return JsonObject()
      .add("version", Checkpoint::kVersion)
      .add("step", notes.state.step)
      .add("skipped_steps", notes.state.skipped_steps)
      .add("training_seconds", notes.state.training_seconds)
      .add("recent_losses", notes.state.recent_losses)
      .add("recent_grad_norms", notes.state.recent_grad_norms)
      .add("steps_on_other_data", notes.state.steps_on_other_data)
      .add("tokens_short", notes.state.tokens_short)
      .add("tokens_short_on_other_data", notes.state.tokens_short_on_other_data)
      .add("averaged_steps", notes.state.averaged_steps)
      .add("total_seconds", notes.total_seconds)
      .add("device", notes.device)
      .add("micro_batch", notes.micro_batch)
      .add("recompute", notes.recompute)
      .add("build", notes.build)
      .add("given", notes.given)
      .line();
}

CheckpointNotes read_notes(Metadata& metadata, const std::string& path) {
  const JsonView json = JsonView::parse(metadata[kStateKey], path);
  const auto need = [&](auto value) {
    if (!value)
      fail_input("{} lacks part of a run's state; move it away to use an older one", path);
    return *value;
  };
  if (const int64_t version = need(json["version"].integer()); version != Checkpoint::kVersion) {
    fail_input("{} is in version {} of the checkpoint format, and this stoker reads {}; upgrade it",
               path, version, Checkpoint::kVersion);
  }
  const auto count = [&](const char* name) {
    const auto value = json[name].integer();
    return need(value >= 0 ? value : std::nullopt);
  };
  const auto later_count = [&](const char* name) { return json[name] ? count(name) : 0; };
  const auto numbers = [&](const char* name) {
    std::vector<double> values;
    for (const JsonView& value : json[name].elements()) values.push_back(need(value.number()));
    return values;
  };
  return {
      .config = config_from_toml(metadata[kConfigKey], path),
      .state = {count("step"), count("skipped_steps"), need(json["training_seconds"].number()),
                numbers("recent_losses"), numbers("recent_grad_norms"),
                later_count("steps_on_other_data"), later_count("tokens_short"),
                later_count("tokens_short_on_other_data"), later_count("averaged_steps")},
      .provenance = need(Provenance::from(metadata)),
      .total_seconds = need(json["total_seconds"].number()),
      .device = need(json["device"].text()),
      .micro_batch = count("micro_batch"),
      .recompute = need(json["recompute"].text()),
      .build = json["build"].text().value_or(""),
      .given = json["given"].text(),
  };
}

// A run may change its precision, and new scales settle within one step. A branch may be the first
// to average its weights, and a mean's first term replaces whatever it held.
bool may_be_missing(const StateTensor& tensor) {
  return tensor.name.starts_with(kFp8Scale) || tensor.name.starts_with("average.");
}

int64_t host_memory_bytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

}  // namespace

void require_finite(std::span<const float> values, const std::string& name, int64_t step) {
  if (all_finite(values)) return;
  fail_run("training diverged at step {}: '{}' holds NaN or infinity; lower optim.lr", step, name);
}

std::optional<Checkpoint> Checkpoint::newest(const RunFiles& run) {
  for (const std::string& path : run.checkpoints()) {
    if (std::optional<Checkpoint> checkpoint = open(path)) return checkpoint;
    note("warning: {} is damaged (its checksum does not match); going back to before it", path);
    std::rename(path.c_str(), (path + ".damaged").c_str());
  }
  return std::nullopt;
}

std::optional<Checkpoint> Checkpoint::open(const std::string& path) {
  MappedFile file(path);
  std::optional<Checkpoint> checkpoint = parse(file.bytes(), path);
  if (checkpoint) checkpoint->file_ = std::move(file);
  return checkpoint;
}

std::optional<Config> Checkpoint::config_in(const std::string& path) {
  Metadata metadata = parse_safetensors(MappedFile(path).bytes(), path).metadata;
  if (!metadata.contains(kConfigKey)) return std::nullopt;
  return config_from_toml(metadata[kConfigKey], path);
}

std::optional<Settings> Checkpoint::given_in(const std::string& path) {
  Metadata metadata = parse_safetensors(MappedFile(path).bytes(), path).metadata;
  if (!metadata.contains(kStateKey)) return std::nullopt;
  const std::optional<std::string> text =
      JsonView::parse(metadata[kStateKey], path)["given"].text();
  if (!text) return std::nullopt;
  Settings given;
  given.add_toml(*text, path);
  return given;
}

std::optional<Checkpoint> Checkpoint::parse(std::string_view bytes, const std::string& path) {
  if (!seal_is_intact(bytes)) return std::nullopt;
  Checkpoint checkpoint;
  checkpoint.path_ = path;
  checkpoint.index_ = parse_safetensors(bytes, path);
  checkpoint.notes_ = read_notes(checkpoint.index_.metadata, path);
  return checkpoint;
}

FastestChoice Checkpoint::fastest_on_resume(const TrainConfig& now) const {
  const Precision before = notes_.config.train.precision;
  const bool allowed_fp8 = before == Precision::fastest || before == Precision::fp8;
  if (now.fastest != FastestChoice::automatic || !allowed_fp8) return now.fastest;
  const auto is_scale = [](const auto& entry) { return entry.first.starts_with(kFp8Scale); };
  return std::ranges::any_of(index_.tensors, is_scale) ? FastestChoice::fp8 : FastestChoice::bf16;
}

void Checkpoint::restore(Engine& engine) const {
  for (const StateTensor& tensor : engine.state()) {
    const auto found = index_.tensors.find(tensor.name);
    if (found == index_.tensors.end() && may_be_missing(tensor)) {
      engine.distribute(tensor);
      continue;
    }
    if (found == index_.tensors.end() || found->second.shape != tensor.shape) {
      fail_input("{} has no tensor '{}' of shape {}; move it away to use an older checkpoint",
                 path_, tensor.name, shape_text(tensor.shape));
    }
    engine.write(tensor.value, to_floats(found->second, path_ + ": " + tensor.name));
    engine.distribute(tensor);
  }
}

CheckpointWriter::CheckpointWriter(RunFiles run, Engine& engine, std::optional<Tokenizer> tokenizer)
    : run_(std::move(run)),
      engine_(&engine),
      tokenizer_(std::move(tokenizer)),
      tensors_(engine.state()),
      offsets_{0} {
  for (const StateTensor& tensor : tensors_) {
    offsets_.push_back(offsets_.back() + tensor.value.size());
  }
  if (!is_folder(run_.checkpoint_folder())) return;
  for (const std::string& name : list_folder(run_.checkpoint_folder())) {
    if (name.starts_with("step_") && name.ends_with(".safetensors.partial")) {
      remove_file(join_path(run_.checkpoint_folder(), name));
    }
  }
}

void CheckpointWriter::write(const CheckpointNotes& notes) {
  write_as(run_.checkpoint(notes.state.step), notes);
}

void CheckpointWriter::write_as(const std::string& path, const CheckpointNotes& notes) {
  wait();
  std::vector<float> values;
  write_file(path, notes, [&](size_t index) -> std::span<const float> {
    engine_->assemble(tensors_[index]);
    return values = engine_->read(tensors_[index].value);
  });
}

void CheckpointWriter::write_in_background(const CheckpointNotes& notes,
                                           std::function<void()> first) {
  wait();
  if (!take_snapshot()) {
    first();
    return write(notes);
  }
  pending_ = std::async(std::launch::async, [this, notes, first = std::move(first)] {
    first();
    const auto* values = reinterpret_cast<const float*>(snapshot_.get());
    write_file(run_.checkpoint(notes.state.step), notes, [&](size_t index) {
      return std::span(values + offsets_[index], values + offsets_[index + 1]);
    });
  });
}

void CheckpointWriter::check() {
  using namespace std::chrono_literals;
  if (pending_.valid() && pending_.wait_for(0s) == std::future_status::ready) pending_.get();
}

void CheckpointWriter::wait() {
  if (pending_.valid()) pending_.get();
}

// False when the host has no room for it.
bool CheckpointWriter::take_snapshot() {
  Device& device = engine_->device();
  if (!snapshot_) {
    const int64_t bytes = offsets_.back() * size_of(DType::f32);
    const int64_t room = device.card() ? host_memory_bytes() : device.free_bytes();
    if (bytes > room / 4) return false;
    try {
      snapshot_ = device.allocate_host(bytes);
    } catch (const RunError&) {
      return false;
    }
  }
  for (size_t i = 0; i < tensors_.size(); ++i) {
    engine_->assemble(tensors_[i]);
    device.copy(snapshot_.get() + offsets_[i] * size_of(DType::f32),
                engine_->address(tensors_[i].value), tensors_[i].value.bytes());
  }
  device.synchronize();
  return true;
}

void CheckpointWriter::write_file(const std::string& path, const CheckpointNotes& notes,
                                  const TensorSource& source) const {
  std::vector<TensorShape> shapes;
  for (const StateTensor& tensor : tensors_) shapes.push_back({tensor.name, tensor.shape});
  Metadata metadata = model_metadata(notes.config.model, tokenizer_);
  metadata.merge(notes.provenance.metadata());
  metadata[kStateKey] = state_json(notes);
  metadata[kConfigKey] = to_toml(notes.config);

  make_folder(parent_folder(path));
  const auto finite_source = [&](size_t index) {
    const std::span<const float> values = source(index);
    require_finite(values, tensors_[index].name, notes.state.step);
    return values;
  };
  write_safetensors(path, shapes, finite_source, metadata, Seal::checksum);

  if (path != run_.checkpoint(notes.state.step)) return;
  const int64_t keep = notes.config.checkpoint.keep;
  for (const std::string& spent : checkpoints_to_remove(run_.checkpoints(), keep)) {
    remove_file(spent);
  }
}

}  // namespace stoker
