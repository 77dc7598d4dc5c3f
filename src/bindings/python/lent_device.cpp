#include "bindings/python/lent_device.h"

#include <fmt/format.h>

#include <map>

#include "runtime/call.h"

namespace stoker::python {

LentDevice::Shared& LentDevice::shared(const std::string& name) {
  // Never destroyed, since CUDA may be gone by then.
  static auto& all = *new std::map<std::string, Shared>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return all[name];
}

LentDevice::LentDevice(const std::string& name, uintptr_t stream)
    : shared_(shared(name)), lock_(shared_.mutex) {
  if (!shared_.device) shared_.device = open_device(name);
  shared_.device->use_stream(as_address(stream));
}

const Target& LentDevice::select_kernels(const KernelRequest& request) {
  const HeadLayout& heads = request.heads;
  const std::string key = fmt::format(
      "{} {} {} {} {} {} {} {} {}", heads.heads, heads.kv_heads, heads.head_size, heads.key_size,
      heads.length, request.window, request.document_mask, request.deterministic, request.portable);
  if (key != shared_.request) {
    shared_.target = &shared_.device->select_kernels(request);
    shared_.request = key;
  }
  return *shared_.target;
}

const Target& LentDevice::any_kernels() {
  return shared_.target != nullptr ? *shared_.target : select_kernels(kernels_for({}, 1, false));
}

}  // namespace stoker::python
