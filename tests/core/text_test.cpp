#include "core/text.h"

#include <gtest/gtest.h>

#include "core/random.h"

namespace stoker {
namespace {

using namespace std::string_literals;

TEST(Text, ReadsEveryWayOfSavingAsTheSameText) {
  for (const std::string& saved :
       {"é=😀\nb"s, "\xEF\xBB\xBFé=😀\r\nb"s, "é=😀\rb"s,
        "\xFF\xFE\xE9\0=\0\x3D\xD8\0\xDE\r\0\n\0b\0"s, "\xFE\xFF\0\xE9\0=\xD8\x3D\xDE\0\0\n\0b"s,
        "\xFF\xFE\0\0\xE9\0\0\0=\0\0\0\0\xF6\x01\0\n\0\0\0b\0\0\0"s}) {
    EXPECT_EQ(decode_text(saved), "é=😀\nb");
  }
  EXPECT_EQ(decode_text("a\0=\0b\0"s), "a=b");
  EXPECT_EQ(decode_text("\0a\0=\0b"s), "a=b");
  EXPECT_EQ(decode_text("one\0two"s), "one\0two"s);
}

TEST(Text, TakesBytesForUtf16OnlyAfterAMarkOrIfTheyAreKnownToBeText) {
  for (const auto& [bytes, expected] : {std::pair("a\0=\0"s, "a\0=\0"s), {"\xFF\xFE=\0"s, "="s}}) {
    std::string text;
    TextDecoder(false).decode(bytes, true, text);
    EXPECT_EQ(text, expected);
  }
  EXPECT_EQ(decode_text("\xFF\xFE\x3D\xD8=\0\0\xDE=\0z"s), "\uFFFD=\uFFFD=\uFFFD");
}

TEST(Text, ReplacesEachInvalidSequenceOnce) {
  EXPECT_EQ(repair_utf8("a\xF0\x9F\x98z"), "a\uFFFDz");
  EXPECT_EQ(repair_utf8("\xC0\x80"), "\uFFFD\uFFFD");
  EXPECT_EQ(repair_utf8("\xED\xA0\x80"), "\uFFFD\uFFFD\uFFFD");
  EXPECT_EQ(repair_utf8("\xF4\x90"), "\uFFFD\uFFFD");
}

TEST(Text, DecodesTheSameWhereverTheStreamIsCut) {
  const std::string alphabet = "\r\na\0\xD8\xDC\xF0\x9F\x80\xE2\xC3"s;
  Random random(1);
  for (const std::string& mark : {""s, "\xFF\xFE"s, "\xFE\xFF"s, "\xFF\xFE\0\0"s}) {
    for (int trial = 0; trial < 50; ++trial) {
      std::string bytes = mark;
      for (int i = 0; i < 600 + trial; ++i) bytes += alphabet[random.below(std::ssize(alphabet))];
      TextDecoder decoder;
      std::string text;
      for (size_t at = 0, size = 0; at < bytes.size(); at += size) {
        decoder.decode(std::string_view(bytes).substr(at, size = random.below(7)), false, text);
      }
      decoder.decode({}, true, text);
      ASSERT_EQ(text, decode_text(bytes));
      ASSERT_EQ(text, repair_utf8(text));
    }
  }
}

}  // namespace
}  // namespace stoker
