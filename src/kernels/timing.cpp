#include "kernels/timing.h"

#include <algorithm>
#include <vector>

#include "core/arithmetic.h"
#include "kernels/device_buffer.h"

namespace stoker::kernels {
namespace {

constexpr int64_t kFlushBytes = 256 * kMiB;  // more than any card's L2
constexpr int kFewestRepeats = 3;
constexpr int kMostRepeats = 2000;

class Event {
 public:
  Event() { check(cudaEventCreate(&event_), "creating a timer"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void record() const { check(cudaEventRecord(event_), "recording a timer"); }

  double milliseconds_since(const Event& start) const {
    float elapsed = 0;
    check(cudaEventSynchronize(event_), "waiting for a timed kernel");
    check(cudaEventElapsedTime(&elapsed, start.event_, event_), "reading a timer");
    return elapsed;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

// All repeats are queued before the first is read, so the card never waits for the host.
double median_of(const std::function<void()>& launch, int repeats, const DeviceBuffer& flush) {
  const std::vector<Event> starts(repeats);
  const std::vector<Event> stops(repeats);
  for (int i = 0; i < repeats; ++i) {
    flush.fill_bytes(0);
    starts[i].record();
    launch();
    stops[i].record();
  }
  std::vector<double> times(repeats);
  for (int i = 0; i < repeats; ++i) times[i] = stops[i].milliseconds_since(starts[i]);
  std::ranges::sort(times);
  return times[repeats / 2];
}

}  // namespace

double median_milliseconds(const std::function<void()>& launch, double seconds) {
  const DeviceBuffer flush(kFlushBytes);
  const double estimate = median_of(launch, kFewestRepeats, flush);
  const double repeats =
      std::clamp<double>(seconds * 1000 / estimate, kFewestRepeats, kMostRepeats);
  return median_of(launch, static_cast<int>(repeats), flush);
}

}  // namespace stoker::kernels
