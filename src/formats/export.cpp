#include "formats/export.h"

#include "core/error.h"
#include "core/text.h"
#include "formats/huggingface/folder.h"
#include "formats/llmc/header.h"
#include "formats/llmc/model_file.h"
#include "formats/nanochat.h"
#include "formats/provenance.h"

namespace stoker {
namespace {

bool belongs_to_a_run(const std::string& path) {
  const std::string name = file_name(path);
  const RunFiles here{parent_folder(path)};
  const RunFiles above{join_path(here.folder, "..")};
  const bool of_llmc = (name.starts_with("model_") || name.starts_with("state_")) &&
                       path_exists(join_path(here.folder, "DONE_" + name.substr(6, 8)));
  return of_llmc || Provenance::of_file(path) || (here.owns(name) && here.holds_run()) ||
         (name.starts_with("step_") && above.holds_run());
}

std::string file_for(const std::string& out, const char* name_in_folder) {
  std::string path = is_folder(out) || out.ends_with('/') ? join_path(out, name_in_folder) : out;
  if (belongs_to_a_run(path)) fail_input("{} belongs to a run; pick another --out", path);
  if (huggingface::is_model_folder(parent_folder(path)) && file_name(path) == "model.safetensors") {
    fail_input("{} belongs to a Hugging Face model; pick another --out", path);
  }
  return path;
}

bool is_llmc_model(std::string_view file) { return llmc::has_magic(file, llmc::kModelMagic); }

DType llmc_dtype(const std::string& path, const std::optional<std::string>& asked) {
  const bool named_bf16 = file_name(path).find("bf16") != std::string::npos;
  const std::string name = lower_case(asked.value_or(named_bf16 ? "bf16" : "fp32"));
  if (name != "bf16" && name != "fp32") fail_input("--dtype is fp32 or bf16, not '{}'", name);
  return name == "bf16" ? DType::bf16 : DType::f32;
}

}  // namespace

std::string export_model(const StoredModel& model, const std::string& format,
                         const std::string& out, const std::optional<std::string>& dtype,
                         bool no_bos) {
  const std::string kind = lower_case(format);
  if (kind != "safetensors" && kind != "hf" && kind != "llmc" && kind != "nanochat") {
    fail_input("--to: '{}' is not a format; use safetensors, hf or llmc, or nanochat", format);
  }
  if (out.empty()) fail_input("--out needs a path");
  if (no_bos && kind != "hf") fail_input("--no-bos is for --to hf; leave it out");
  if (kind != "safetensors" && model.shape().definition != nullptr) {
    fail_input("{} has its own model code, which --to {} cannot hold; use --to safetensors",
               model.source, kind);
  }
  if (kind == "hf" && model.shape().family != Family::decoder) {
    fail_input("{} has a model.family that --to hf cannot hold; use --to safetensors",
               model.source);
  }
  if (kind != "safetensors" && model.shape().activation_shift != 0) {
    fail_input("{} has a model.activation_shift, which --to {} cannot hold; use --to safetensors",
               model.source, kind);
  }
  if (kind == "llmc") {
    std::string path = file_for(out, "model.bin");
    require_replaceable(path, is_llmc_model, "an llm.c model", "--out");
    llmc::export_model(model, path, llmc_dtype(path, dtype));
    return path;
  }
  if (dtype) fail_input("--dtype is for --to llmc; the other formats are written in fp32");
  if (kind == "nanochat") return nanochat::save(model, out);
  if (kind == "hf") {
    huggingface::save(model, out, model.prompts_need_bos && !no_bos);
    return out;
  }
  std::string path = file_for(out, "model.safetensors");
  require_replaceable(path, is_saved_model, "a model that stoker exported", "--out");
  make_folder(parent_folder(path));
  save_model(path, model.shape(), model.tokenizer,
             [&](const Parameter& parameter) { return model.read(parameter); });
  return path;
}

}  // namespace stoker
