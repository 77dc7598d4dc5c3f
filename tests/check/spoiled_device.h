#pragma once

#include <algorithm>
#include <cstring>
#include <functional>

#include "backend/device.h"
#include "compile/cost.h"
#include "core/error.h"
#include "runtime/check/gap.h"

namespace stoker::testing {

enum class Damage : uint8_t { zeroed_rows, one_nan, doubled, failed_launch };

// Another device, some of whose kernels give a wrong first result.
class SpoiledDevice : public Device {
 public:
  explicit SpoiledDevice(std::unique_ptr<Device> sound) : sound_(std::move(sound)) {}

  // It gets such as "down: matmul(fp8)+residual on hopper".
  std::function<bool(const std::string& name)> is_spoiled = [](const auto&) { return false; };
  Damage damage = Damage::zeroed_rows;

  void spoil(const std::string& part_of_name) {
    is_spoiled = [=](const std::string& name) {
      return name.find(part_of_name) != std::string::npos;
    };
  }

  std::string name() const override { return sound_->name(); }
  std::optional<GpuCard> card() const override { return sound_->card(); }
  int64_t free_bytes() const override { return sound_->free_bytes(); }
  const Target& select_kernels(const KernelRequest& request) override {
    return *(target_ = &sound_->select_kernels(request));
  }
  Allocation allocate(int64_t bytes) override { return sound_->allocate(bytes); }
  Allocation allocate_host(int64_t bytes) override { return sound_->allocate_host(bytes); }
  void copy(void* to, const void* from, int64_t bytes) override { sound_->copy(to, from, bytes); }
  void copy_rows(void* to, const void* from, int64_t rows, int64_t row_bytes,
                 int64_t from_stride) override {
    sound_->copy_rows(to, from, rows, row_bytes, from_stride);
  }
  void fill(void* to, uint8_t byte, int64_t bytes) override { sound_->fill(to, byte, bytes); }
  void synchronize() override { sound_->synchronize(); }
  void prepare(const std::vector<const Graph*>& graphs) override { sound_->prepare(graphs); }
  double measure_tflops() override { return sound_->measure_tflops(); }

  std::unique_ptr<Program> compile(const Graph& graph, const Bindings& bindings) override {
    return std::make_unique<OneByOne>(*this, graph, bindings);
  }

 protected:
  // What runs in place of an op, and what it is said to take.
  virtual KernelOp stand_in(const KernelOp& op) { return op; }
  virtual double milliseconds_of(const KernelOp& /*op*/) { return 1; }

  std::unique_ptr<Device> sound_;
  const Target* target_ = nullptr;

 private:
  struct OneByOne : Program {
    OneByOne(SpoiledDevice& owner, const Graph& all, Bindings at)
        : device(owner), nodes(all.nodes), graph(all), bound(std::move(at)) {}

    void run() override { run_timed(); }
    Bindings& bindings() override { return bound; }
    void run_nodes(size_t first, size_t end) override { timed(first, end); }
    std::vector<NodeTime> run_timed() override { return timed(0, nodes.size()); }

    std::vector<NodeTime> timed(size_t first, size_t end) {
      std::vector<NodeTime> times;
      double now = 0;
      for (size_t index = first; index < end; ++index) {
        Node node = nodes[index];
        graph.nodes = {{device.stand_in(node.op)}};
        Bindings own = bound;
        own.plan.workspace_offsets = {own.plan.workspace_offsets[index]};
        own.plan.workspace_bytes = {own.plan.workspace_bytes[index]};
        device.sound_->compile(graph, own)->run_timed();
        if (device.is_spoiled(describe(node) + " on " + device.target_->kernel_name(node.op))) {
          if (device.damage == Damage::failed_launch) {
            fail_run("{}: too many resources requested for launch", describe(node));
          }
          const Operands operands = operands_of(node.op);
          device.harm(*(operands.writes.empty() ? operands.updates : operands.writes).at(0), own);
        }
        times.push_back({now, device.milliseconds_of(node.op)});
        now += times.back().duration_ms;
      }
      return times;
    }

    SpoiledDevice& device;
    std::vector<Node> nodes;
    Graph graph;
    Bindings bound;
  };

  void harm(Value value, const Bindings& at) {
    const int64_t size = size_of(value.dtype);
    std::vector<uint8_t> bytes(span_bytes(value));
    copy(bytes.data(), at(value).data, std::ssize(bytes));
    synchronize();
    if (damage == Damage::one_nan) std::memset(bytes.data(), 0xFF, size);
    for (int64_t index = 0; index < value.size(); ++index) {
      const int64_t row = index / value.cols;
      uint8_t* element = &bytes[(row * value.pitch() + index % value.cols) * size];
      if (damage == Damage::zeroed_rows && row % 16 == 0) std::memset(element, 0, size);
      if (damage == Damage::doubled) double_in_place(element, value.dtype);
    }
    copy(at(value).data, bytes.data(), std::ssize(bytes));
    synchronize();
  }

  static void double_in_place(uint8_t* element, DType type) {
    if (is_fp8(type)) {
      *element = float_to_fp8(2 * fp8_to_float(*element, type), type);
    } else if (type == DType::bf16) {
      auto* code = reinterpret_cast<uint16_t*>(element);
      *code = float_to_bf16(2 * bf16_to_float(*code));
    } else if (type == DType::f32) {
      *reinterpret_cast<float*>(element) *= 2;
    } else {
      std::memset(element, 0, size_of(type));  // twice an index may lie outside its table
    }
  }
};

}  // namespace stoker::testing
