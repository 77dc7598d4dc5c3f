#pragma once

#include <gtest/gtest.h>

#include "backend/device.h"
#include "backend/machine.h"

namespace stoker::testing {

class OnGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const std::string obstacle = gpu_obstacle(0); !obstacle.empty()) GTEST_SKIP() << obstacle;
    gpu = open_device("cuda");
  }

  std::unique_ptr<Device> gpu;
};

}  // namespace stoker::testing
