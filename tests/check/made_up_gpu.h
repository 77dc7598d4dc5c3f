#pragma once

#include <list>

#include "backend/cpu/cpu_device.h"
#include "check/spoiled_device.h"
#include "engine/card_like.h"
#include "runtime/check/jitter.h"

namespace stoker::testing {

// The CPU in the guise of an H100: it runs bf16 schedules, and names its kernels as that card does.
class MadeUpGpu : public SpoiledDevice {
 public:
  MadeUpGpu() : SpoiledDevice(open_cpu_device(1)) {}

  std::string serial;         // its fingerprint
  bool is_rough = false;      // it rounds every step of a body, more than any real card does
  double fp8_matmul_ms = 10;  // a bf16 one takes 10, and other ops 1
  int64_t launches = 0;

  std::optional<GpuCard> card() const override { return card_named("h100"); }
  std::string fingerprint() const override { return serial; }
  const Target& select_kernels(const KernelRequest& request) override {
    return *(target_ = &targets_.emplace_back(sound_->select_kernels({}), request));
  }

 private:
  static KernelOp roughened(const KernelOp& op) { return Jitter(1000).disturbed(op); }

  struct Named : Target {
    Named(const Target& cpu, KernelRequest wanted)
        : like(cpu, DType::bf16), request(std::move(wanted)) {}

    DType compute_type() const override { return DType::bf16; }
    Abilities abilities() const override { return like.abilities(); }
    bool can_fuse(const KernelOp& op) const override { return like.can_fuse(op); }
    int64_t loss_chunk_rows(int64_t /*vocab*/) const override { return 4096; }
    int64_t workspace_bytes(const KernelOp& op) const override {
      return std::max(like.workspace_bytes(op), like.workspace_bytes(roughened(op)));
    }
    std::string kernel_name(const KernelOp& op) const override {
      if (std::holds_alternative<op::Matmul>(op)) return request.portable ? "cublaslt" : "hopper";
      if (!std::string_view(name_of(op)).starts_with("attention")) return "portable";
      return request.attention == "auto" ? "hopper" : request.attention;
    }

    CardLike like;
    KernelRequest request;
  };

  KernelOp stand_in(const KernelOp& op) override {
    ++launches;
    return is_rough ? roughened(op) : op;
  }
  double milliseconds_of(const KernelOp& op) override {
    if (!std::holds_alternative<op::Matmul>(op)) return 1;
    return cost_of(op).fp8 ? fp8_matmul_ms : 10;
  }

  std::list<Named> targets_;
};

}  // namespace stoker::testing
