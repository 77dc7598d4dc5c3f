#include "backend/cards.h"

#include <cctype>
#include <cstdlib>

#include "core/arithmetic.h"
#include "core/error.h"
#include "core/spelling.h"

namespace stoker {
namespace {

// Lower-case runs of letters or of digits: "rtx4090" and "RTX 4090" give the same words.
std::vector<std::string> words_of(const std::string& name) {
  std::vector<std::string> words;
  unsigned char previous = ' ';
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) {
      if (std::isalnum(previous) == 0 || std::isdigit(previous) != std::isdigit(letter)) {
        words.emplace_back();
      }
      words.back() += static_cast<char>(std::tolower(letter));
    }
    previous = letter;
  }
  return words;
}

// A name without the words that drivers add and that do not change a card's peaks.
struct CardName {
  std::string model;
  std::string gigabytes;  // empty when the name gives no size
};

CardName parse_name(const std::string& name) {
  const std::vector<std::string> words = words_of(name);
  CardName parsed;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const std::string next = i + 1 < words.size() ? words[i + 1] : "";
    const bool numbered = word == "sxm" || word == "hbm";
    if (next == "gb") parsed.gigabytes = word;
    if (next == "gb" || (numbered && next.size() == 1)) {
      ++i;
    } else if (!numbered && word != "nvidia" && word != "geforce" && word != "tesla" &&
               word != "blackwell" && word != "workstation" && word != "edition") {
      parsed.model += word;
    }
  }
  return parsed;
}

// A card has a little more or less than its name says, so the table's figure stands when it is
// near.
int64_t memory_of(const GpuCard& card, const std::string& name) {
  const std::string size = parse_name(name).gigabytes;
  if (size.empty()) return card.memory_bytes;
  const std::optional<double> gib = parse_number(size);
  if (!gib || *gib < 1 || *gib > 4096) {
    fail_input("--gpu: '{}' has no possible size; write it as in a100-40gb", name);
  }
  const int64_t named = static_cast<int64_t>(*gib) * kGiB;
  return std::abs(named - card.memory_bytes) * 10 < named ? card.memory_bytes : named;
}

}  // namespace

const std::vector<GpuCard>& known_cards() {
  // GeForce cards halve their rate when they accumulate in fp32, as training does. The RTX 5090's
  // FP8 is the exception: cuBLASLt uses its block-scaled instruction, which keeps the full rate.
  static const std::vector<GpuCard> cards = {
      {"T4", 75, 15360 * kMiB, 0, 0, 320},
      {"A100", 80, 81920 * kMiB, 312, 0, 2039},
      {"A100 40GB", 80, 40960 * kMiB, 312, 0, 1555},
      {"A100 PCIe", 80, 81920 * kMiB, 312, 0, 1935},
      {"A100 PCIe 40GB", 80, 40960 * kMiB, 312, 0, 1555},
      {"A10G", 86, 23028 * kMiB, 70, 0, 600},
      {"RTX 3090", 86, 24576 * kMiB, 71, 0, 936},
      {"L4", 89, 23034 * kMiB, 121, 242, 300},
      {"L40S", 89, 46068 * kMiB, 362, 733, 864},
      {"RTX 4090", 89, 24564 * kMiB, 165.2, 330.3, 1008},
      {"H100", 90, 81559 * kMiB, 989.4, 1978.9, 3350},
      {"H100 PCIe", 90, 81559 * kMiB, 756, 1513, 2000},
      {"H100 NVL", 90, 95830 * kMiB, 835, 1671, 3900},
      {"H200", 90, 143771 * kMiB, 989.4, 1978.9, 4800},
      {"B200", 100, 183359 * kMiB, 2250, 4500, 7700},
      {"RTX 5090", 120, 32607 * kMiB, 209.5, 838, 1792},
      {"RTX PRO 6000", 120, 97887 * kMiB, 503.8, 1007.6, 1792},
      {"RTX PRO 6000 Max-Q", 120, 97887 * kMiB, 438.9, 877.9, 1792},
      {"RTX PRO 6000 Server", 120, 97887 * kMiB, 500, 1000, 1597},
  };
  return cards;
}

const GpuCard* find_card(const std::string& name) {
  const CardName wanted = parse_name(name);
  const GpuCard* of_any_size = nullptr;
  for (const GpuCard& card : known_cards()) {
    const CardName known = parse_name(card.name);
    if (known.model != wanted.model && known.model != "rtx" + wanted.model) continue;
    if (known.gigabytes == wanted.gigabytes) return &card;
    if (known.gigabytes.empty()) of_any_size = &card;
  }
  return of_any_size;
}

GpuCard card_named(const std::string& name) {
  if (const GpuCard* known = find_card(name)) {
    GpuCard card = *known;
    card.memory_bytes = memory_of(card, name);
    return card;
  }
  std::string names;
  for (const GpuCard& card : known_cards()) names += (names.empty() ? "" : ", ") + card.name;
  fail_input(
      "--gpu: no card is known as '{}'. Name one of its generation with your card's memory, as in "
      "'4090 16GB': {}",
      name, names);
}

}  // namespace stoker
