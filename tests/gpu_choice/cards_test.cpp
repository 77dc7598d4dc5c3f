#include "backend/cards.h"

#include <gtest/gtest.h>

namespace stoker {
namespace {

TEST(CardTable, EachEditionHasItsOwnPeaksUnderTheDriversName) {
  const struct {
    const char* name;
    double bf16_tflops, fp8_tflops, memory_gb_per_second;
  } sheets[] = {
      {"NVIDIA A100-SXM4-80GB", 312, 0, 2039},
      {"NVIDIA A100-SXM4-40GB", 312, 0, 1555},
      {"NVIDIA A100 80GB PCIe", 312, 0, 1935},
      {"NVIDIA A100-PCIE-40GB", 312, 0, 1555},
      {"NVIDIA H100 80GB HBM3", 989.4, 1978.9, 3350},
      {"NVIDIA B200", 2250, 4500, 7700},
      {"NVIDIA GeForce RTX 4090", 165.2, 330.3, 1008},
      {"NVIDIA GeForce RTX 5090", 209.5, 838, 1792},
      {"NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 503.8, 1007.6, 1792},
      {"NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 438.9, 877.9, 1792},
      {"NVIDIA RTX PRO 6000 Blackwell Server Edition", 500, 1000, 1597},
  };
  for (const auto& sheet : sheets) {
    SCOPED_TRACE(sheet.name);
    const GpuCard card = card_named(sheet.name);
    EXPECT_EQ(card.bf16_tflops, sheet.bf16_tflops);
    EXPECT_EQ(card.fp8_tflops, sheet.fp8_tflops);
    EXPECT_EQ(card.memory_gb_per_second, sheet.memory_gb_per_second);
  }
}

TEST(CardTable, EveryRowIsFoundByItsOwnName) {
  for (const GpuCard& card : known_cards()) {
    EXPECT_EQ(find_card(card.name), &card) << card.name;
    EXPECT_EQ(card_named(card.name).memory_bytes, card.memory_bytes) << card.name;
    EXPECT_EQ(card.has_bf16(), card.bf16_tflops > 0) << card.name;
    EXPECT_EQ(card.has_fp8(), card.fp8_tflops > 0) << card.name;
  }
}

}  // namespace
}  // namespace stoker
