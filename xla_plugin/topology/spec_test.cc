#include "xla_plugin/topology/spec.h"

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "xla_plugin/base/testing.h"

namespace pocketpod {
namespace {

using Ints = std::vector<int64_t>;

std::string Canonical(std::string_view name) {
  const TopologySpec spec = ParseTopology(name);
  return SliceName(*spec.chip, spec.shape);
}

// Returns the name that an error message proposes.
std::string Suggestion(const std::string& message) {
  const size_t start = message.rfind("mean '") + 6;
  return message.substr(start, message.rfind('\'') - start);
}

TEST(Names, AreReadAsPeopleTypeThem) {
  for (const char* name :
       {"v5e:4x4", "v5e=4x4", "TPU v5 lite:4x4", " V5E : 4 × 4\n", "v5e-16", "v5litepod-16",
        "v5e:4x4x1", "v5e 4x4", "tpu-v5-lite:4X4", "v5e-4x4", "\"v5e:4x4\""}) {
    EXPECT_EQ(Canonical(name), "v5e:4x4") << name;
  }
  EXPECT_EQ(Canonical("v5:2x2x1"), "v5p:2x2x1");
  EXPECT_EQ(Canonical("TPU v4 2x2x2"), "v4:2x2x2");
  EXPECT_EQ(Canonical("TPU7x:2x2x1"), "tpu7x:2x2x1");
}

// The shapes are those of MaxText's table of accelerator types.
TEST(Names, AcceleratorTypesHaveTheCloudsShapes) {
  EXPECT_EQ(Canonical("v6e-1"), "v6e:1x1");
  EXPECT_EQ(Canonical("v5e-128"), "v5e:8x16");
  EXPECT_EQ(Canonical("v4-8"), "v4:2x2x1");
  EXPECT_EQ(Canonical("v5p-64"), "v5p:2x4x4");
  EXPECT_EQ(Canonical("v5p-384"), "v5p:4x4x12");
  EXPECT_EQ(Canonical("v5p-768"), "v5p:4x8x12");
  EXPECT_EQ(Canonical("v5p-12288"), "v5p:16x16x24");
  EXPECT_EQ(Canonical("v5p-17920"), "v5p:16x20x28");
  EXPECT_EQ(Canonical("tpu7x-128"), "tpu7x:4x4x4");
}

TEST(Names, EightChipTypesAreOneHostAndLibtpusTwoByFourIsTwo) {
  EXPECT_EQ(ParseTopology("v6e-8").host_bounds, (Coords{2, 4, 1}));
  EXPECT_EQ(ParseTopology("v6e:2x4").host_bounds, (Coords{2, 2, 1}));
}

TEST(Names, ErrorsQuoteTheInputAndSuggestTheNearestName) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"v5e:3x3", "v5e:4x4"},   {"v5e:0x4", "v5e:2x4"},
      {"v6:4x4", "v6e:4x4"},    {"v5e:32x32", "v5e:16x16"},
      {"v5p:4x4", "v5p:2x2x4"}, {"v5e:2x2x2", "v5e:2x4"},
      {"v5e-17", "v5e-16"},     {"v5p-7", "v5p-8"},
      {"v5e", "v5e:2x2"},       {"v5e:4 4", "v5e:4x4"},
      {"v5e:-4x4", "v5e:4x4"},  {"v5p:4x4x8_twisted", "v5p:4x4x8"},
      {"4x8", "v5e:4x8"},       {"v4:99999999999x4x4", "v4:16x16x16"},
  };
  for (const auto& [name, nearest] : cases) {
    const Status status = Catch([&name = name] { ParseTopology(name); });
    EXPECT_TRUE(IsError(status, Code::kInvalidArgument, Quote(name)));
    EXPECT_EQ(Suggestion(status.message), nearest) << name;
  }
}

TEST(Names, AnyTextIsAPodOrGetsASuggestionThatIsOne) {
  const std::vector<std::string> pieces = {"v5e", "v4", "tpu7x", "v5",   ":", "-",
                                           "x",   "×",  " ",     "0",    "1", "2",
                                           "3",   "16", "999",   "\xff", "=", "x4"};
  std::mt19937 random(1);
  int pods = 0;
  for (int i = 0; i < 5000; ++i) {
    std::string name = i % 2 == 0 ? "" : pieces[random() % 4] + ":";
    for (size_t n = random() % 6; n > 0; --n) name += pieces[random() % pieces.size()];
    const Status status = Catch([&] { name = Canonical(name); });
    pods += status.ok() ? 1 : 0;
    const std::string valid = status.ok() ? name : Suggestion(status.message);
    ASSERT_TRUE(Catch([&] { ParseTopology(valid); }).ok()) << name << ": " << status.message;
  }
  EXPECT_GT(pods, 20);
}

TEST(Keywords, SetSlicesHostsAndWraparound) {
  const TopologySpec spec = ParseTopology("v5e:2x4", {{"num_slices", int64_t{3}},
                                                      {"chips_per_host_bounds", Ints{2, 4, 1}},
                                                      {"chip_config_name", "default"},
                                                      {"wrap", Ints{0, 1, 0}}});
  EXPECT_EQ(spec, (TopologySpec{FindChip("v5e"), {2, 4, 1}, {2, 4, 1}, {false, true, false}, 3}));
}

TEST(Keywords, BadOnesAreQuotedWithAWayOut) {
  const auto expect = [](const Options& options, std::string_view text) {
    EXPECT_ERROR(ParseTopology("v5e:16x16", options), Code::kInvalidArgument, text);
  };
  expect({{"num_slice", int64_t{2}}}, "Did you mean 'num_slices'?");
  expect({{"num_slices", int64_t{0}}}, "num_slices=0");
  expect({{"num_slices", true}}, "num_slices=True");
  expect({{"num_slices", INT64_MAX}}, "65,536 devices, which is 256 such slices");
  expect({{"chips_per_host_bounds", Ints{3, 2, 1}}}, "try (2, 2, 1)");
  expect({{"chips_per_host_bounds", Ints{0, 2, 1}}}, "such as (2, 2, 1)");
  expect({{"chip_config_name", "megacore"}}, "'default'");
  expect({{"wrap", Ints{}}}, "such as (True, True, False)");
}

}  // namespace
}  // namespace pocketpod
