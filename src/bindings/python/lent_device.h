#pragma once

#include <cstdint>
#include <mutex>

#include "backend/device.h"

namespace stoker::python {

// A device that this process shares with PyTorch, for one thread and on PyTorch's stream. Take it
// without the GIL.
class LentDevice {
 public:
  // `name` is cpu or cuda:N.
  LentDevice(const std::string& name, uintptr_t stream);

  Device& operator*() const { return *shared_.device; }
  Device* operator->() const { return shared_.device.get(); }

  // Kernels are tried again only when the request differs from the last.
  const Target& select_kernels(const KernelRequest& request);
  // For work without attention, which any selection runs.
  const Target& any_kernels();

 private:
  struct Shared {
    std::mutex mutex;
    std::unique_ptr<Device> device;
    std::string request;
    const Target* target = nullptr;
  };

  static Shared& shared(const std::string& name);

  Shared& shared_;
  std::scoped_lock<std::mutex> lock_;
};

inline std::byte* as_address(uintptr_t number) {
  return reinterpret_cast<std::byte*>(number);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace stoker::python
