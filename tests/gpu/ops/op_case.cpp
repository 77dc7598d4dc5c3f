#include "gpu/ops/op_case.h"

#include <fmt/core.h>

#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_device.h"
#include "backend/cuda/op_kernels.h"
#include "core/arithmetic.h"
#include "core/random.h"
#include "kernels/device_buffer.h"
#include "kernels/vendor/cublas.h"

namespace stoker {
namespace {

using Bytes = std::vector<uint8_t>;
using kernels::check;

constexpr int64_t kGuardBytes = 1024;

void write_element(uint8_t* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::f32) reinterpret_cast<float*>(data)[index] = value;
  if (dtype == DType::i32) reinterpret_cast<int32_t*>(data)[index] = static_cast<int32_t>(value);
  if (dtype == DType::bf16) reinterpret_cast<uint16_t*>(data)[index] = float_to_bf16(value);
  if (is_fp8(dtype)) data[index] = std::isnan(value) ? 0x7F : float_to_fp8(value, dtype);
}

float read_element(const uint8_t* data, DType dtype, int64_t index) {
  if (is_fp8(dtype)) return fp8_to_float(data[index], dtype);
  if (dtype == DType::bf16) return bf16_to_float(reinterpret_cast<const uint16_t*>(data)[index]);
  if (dtype == DType::f32) return reinterpret_cast<const float*>(data)[index];
  return static_cast<float>(reinterpret_cast<const int32_t*>(data)[index]);
}

DType on_cpu(DType dtype) { return dtype == DType::bf16 ? DType::f32 : dtype; }

// The tensors one after another, with guard bytes between them, and then the workspace.
struct Layout {
  Layout(const Graph& graph, bool for_cpu) {
    offsets.resize(kRegionCount);
    for (int32_t buffer = kRegionCount; buffer < graph.buffer_count(); ++buffer) {
      Value value = graph.whole_temporary(buffer);
      if (for_cpu) value.dtype = on_cpu(value.dtype);
      values.push_back(value);
      offsets.push_back(bytes);
      bytes += round_up(value.bytes(), 256) + kGuardBytes;
    }
  }

  int64_t offset(Value value) const { return offsets[value.buffer]; }
  Bindings bindings(void* memory) const {
    return {{}, static_cast<std::byte*>(memory), {.buffer_offsets = offsets}};
  }

  std::vector<Value> values;
  std::vector<int64_t> offsets;
  int64_t bytes = kGuardBytes;
};

void run_on_cpu(KernelOp op, const Layout& layout, Bytes& memory) {
  static const auto cpu = open_cpu_device(1);
  for (Value* value : operands_of(op).all()) value->dtype = on_cpu(value->dtype);
  const int64_t workspace = cpu->select_kernels({}).workspace_bytes(op);
  memory.resize(layout.bytes + workspace);
  Bindings at = layout.bindings(memory.data());
  at.plan.workspace_offsets = {layout.bytes};
  at.plan.workspace_bytes = {workspace};
  Graph graph(DType::f32);
  graph.append(op);
  cpu->compile(graph, at)->run();
}

class GpuMemory {
 public:
  GpuMemory(const Layout& layout, const std::vector<KernelOp>& ops) : layout_(layout) {
    for (const KernelOp& op : ops) workspace_ = std::max(workspace_, cuda::op_workspace_bytes(op));
    buffer = kernels::DeviceBuffer(layout.bytes + workspace_ + kGuardBytes);
  }

  void launch(const KernelOp& op, cudaStream_t stream) const {
    static auto* cublas = new kernels::Cublas;
    const Bindings at = layout_.bindings(buffer.data());
    const cuda::LaunchContext context{
        at, {at.arena + layout_.bytes, DType::byte, 1, workspace_}, stream, *cublas};
    const auto visitor = [&](const auto& typed) {
      if constexpr (requires { cuda::launch(typed, context); }) cuda::launch(typed, context);
    };
    std::visit(visitor, op);
  }

  void upload(const Bytes& bytes) const {
    check(cudaMemcpy(buffer.data(), bytes.data(), bytes.size(), cudaMemcpyDefault), "uploading");
  }

  Bytes download() const {
    Bytes all(layout_.bytes + kGuardBytes);
    const uint8_t* from = buffer.as<uint8_t>();
    check(cudaMemcpy(all.data(), from, layout_.bytes, cudaMemcpyDefault), "downloading");
    check(cudaMemcpy(&all[layout_.bytes], from + layout_.bytes + workspace_, kGuardBytes,
                     cudaMemcpyDefault),
          "downloading");
    return all;
  }

  kernels::DeviceBuffer buffer;

 private:
  const Layout& layout_;
  int64_t workspace_ = 0;
};

void run_from_cuda_graph(const GpuMemory& gpu, const std::vector<KernelOp>& ops) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamCreate(&stream), "creating a stream");
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "starting a capture");
  for (const KernelOp& op : ops) gpu.launch(op, stream);
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
  check(cudaGraphLaunch(executable, stream), "launching a graph");
  check(cudaStreamSynchronize(stream), "running a graph");
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
}

// The most that rounding moves a value. Both sides round FP8, so it may land one step away.
double rounding(DType dtype, double value) {
  if (dtype == DType::e4m3) return std::max(std::fabs(value) / 8, 0x1p-9);
  if (dtype == DType::e5m2) return std::max(std::fabs(value) / 4, 0x1p-16);
  return std::fabs(value) * (dtype == DType::bf16 ? 0x1.2p-8 : 1e-5);
}

void compare(Value value, const uint8_t* ours, const uint8_t* truth, double noise) {
  double squares = 0;
  for (int64_t i = 0; i < value.size(); ++i) {
    const double expected = read_element(truth, on_cpu(value.dtype), i);
    squares += expected * expected;
  }
  const double rms = std::sqrt(squares / static_cast<double>(value.size()));
  int64_t wrong = 0;
  double error_squares = 0;
  std::string examples;
  for (int64_t i = 0; i < value.size(); ++i) {
    const double expected = read_element(truth, on_cpu(value.dtype), i);
    const double found = read_element(ours, value.dtype, i);
    const double error = std::fabs(found - expected);
    error_squares += error * error;
    const bool exact = value.dtype == DType::i32;
    if (error <= (exact ? 0 : rounding(value.dtype, expected) + noise * rms)) continue;
    if (++wrong > 3) continue;
    examples += fmt::format(" [{}, {}] is {:.6g}, not {:.6g};", i / value.cols, i % value.cols,
                            found, expected);
  }
  const double error = std::sqrt(error_squares / std::max(squares, 1e-300));
  if (wrong == 0 && error < (is_fp8(value.dtype) ? 0.04 : 0.004 + noise)) return;
  ADD_FAILURE() << fmt::format("tensor {} ({} x {} {}, rms {:.3g}): {} wrong, error {:.3g};{}",
                               value.buffer - kRegionCount, value.rows, value.cols,
                               name_of(value.dtype), rms, wrong, error, examples);
}

}  // namespace

Value OpCase::filled(int64_t rows, int64_t cols, DType dtype, Fill fill) {
  fills_.push_back(std::move(fill));
  return tensors_.temporary(rows, cols, dtype);
}

Value OpCase::random(int64_t rows, int64_t cols, DType dtype, float spread, float center) {
  const uint64_t seed = Random(fills_.size()).next();
  return filled(rows, cols, dtype,
                [=](int64_t i) { return center + spread * Random(seed + i).normal(); });
}

Value OpCase::scalar(float value) {
  return filled(1, 1, DType::f32, [=](int64_t) { return value; });
}

Value OpCase::tokens(int64_t rows, int64_t vocab) {
  return filled(rows, 1, DType::i32, [=](int64_t i) {
    const auto rank = static_cast<int64_t>(std::pow(vocab + 1, Random(i).uniform()));
    return static_cast<float>((rank * 7919 - 7920 + vocab) % vocab);  // commonest: the last id
  });
}

Value OpCase::result(int64_t rows, int64_t cols, DType dtype) {
  return filled(rows, cols, dtype, [=](int64_t) { return dtype == DType::i32 ? -1 : NAN; });
}

Fp8Values OpCase::fp8(int64_t rows, int64_t cols, const Copies& copies) {
  if (!copies.plain && !copies.transposed) return {};
  const float scale = copies.largest / largest_fp8(copies.dtype);
  return {copies.plain ? result(rows, cols, copies.dtype) : Value{},
          copies.transposed ? result(cols, rows, copies.dtype) : Value{},
          filled(1, 2, DType::f32, [=](int64_t i) { return i == 0 ? scale : 0; })};
}

void OpCase::check() const {
  const Layout host(tensors_, true);
  const Layout device(tensors_, false);
  Bytes truth(host.bytes), start(device.bytes, 0xFF);
  for (size_t index = 0; index < fills_.size(); ++index) {
    const Value value = device.values[index];
    uint8_t* wide = &truth[host.offset(value)];
    uint8_t* narrow = &start[device.offset(value)];
    for (int64_t i = 0; i < value.size(); ++i) {
      write_element(narrow, value.dtype, i, fills_[index](i));
      write_element(wide, on_cpu(value.dtype), i, read_element(narrow, value.dtype, i));
    }
  }
  for (const KernelOp& op : ops_) run_on_cpu(op, host, truth);

  const GpuMemory gpu(device, ops_);
  gpu.upload(start);
  for (const KernelOp& op : ops_) gpu.launch(op, nullptr);
  Bytes ours = gpu.download();
  gpu.upload(start);
  run_from_cuda_graph(gpu, ops_);
  EXPECT_TRUE(gpu.download() == ours) << "a second run gave other bits";

  for (const Value& value : device.values) {
    compare(value, &ours[device.offset(value)], &truth[host.offset(value)], noise);
    std::memset(&ours[device.offset(value)], 0xFF, value.bytes());
  }
  EXPECT_TRUE(ours == Bytes(ours.size(), 0xFF)) << "memory outside the operands was written";
}

void GpuOps::SetUp() {
  int major = 0;
  const cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (status != cudaSuccess || major < 8) GTEST_SKIP() << "no GPU of sm_80 or later";
}

}  // namespace stoker
