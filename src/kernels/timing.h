#pragma once

#include <functional>

namespace stoker::kernels {

// The median time of the work that `launch` puts on the default stream, repeated for about
// `seconds` after a warm-up. The L2 cache is flushed before each repeat.
double median_milliseconds(const std::function<void()>& launch, double seconds);

}  // namespace stoker::kernels
