#include "xla_plugin/sharding/lowering.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <string>
#include <vector>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/sharding/warnings.h"

namespace pocketpod::sharding {
namespace {

class LoweringTest : public testing::Test {
 protected:
  LoweringTest() {
    module_.member_source = [](int i) { return StrCat("member:", i); };
    module_.call_source = [](int i) { return StrCat("call:", i); };
    module_.pin_text = [](int i) { return StrCat("pin:", i); };
  }

  Member& Add(int64_t group, int value, Place place = {}) {
    Member& member = module_.members.emplace_back();
    member.group = group;
    member.value = member.origin = member.array = value;
    member.dims = {8, 32};
    member.bytes = 1024;
    member.place = place;
    return member;
  }

  std::vector<int> Groups() const { return Lower(module_).groups; }

  testing::AssertionResult WarnsOnce(const std::string& text) const {
    const std::vector<Warning> warnings = Lower(module_).warnings;
    if (warnings.size() != 1) return testing::AssertionFailure() << warnings.size() << " warnings";
    return IsError({Code::kUnknown, warnings[0].message}, Code::kUnknown, text);
  }

  Module module_;
};

TEST_F(LoweringTest, NumbersGroupsByTheirFirstMembersWhateverTheirIds) {
  int value = 0;
  for (const int64_t id : {std::numeric_limits<int64_t>::max(), int64_t{-7}, int64_t{0}}) {
    Add(id, value++);
    Add(id, value++);
  }
  Add(-7, value);
  EXPECT_EQ(Groups(), (std::vector{0, 0, 1, 1, 2, 2, 1}));
  EXPECT_TRUE(Lower(module_).warnings.empty());
}

TEST_F(LoweringTest, MergesAsAFloodFillWould) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 50; ++round) {
    module_.members.clear();
    for (int i = 0; i < 40; ++i)
      Add(static_cast<int>(random() % 30), static_cast<int>(random() % 50));
    const std::vector<Member>& members = module_.members;
    std::vector<int> expected(members.size(), -1);
    int count = 0;
    for (size_t start = 0; start < members.size(); ++start) {
      if (expected[start] >= 0) continue;
      expected[start] = count++;
      for (std::vector<size_t> open = {start}; !open.empty();) {
        const Member& from = members[open.back()];
        open.pop_back();
        for (size_t i = 0; i < members.size(); ++i) {
          if (expected[i] < 0 &&
              (members[i].group == from.group || members[i].value == from.value)) {
            expected[i] = expected[start];
            open.push_back(i);
          }
        }
      }
    }
    ASSERT_EQ(Groups(), expected);
  }
}

TEST_F(LoweringTest, MergesAChainOfAHundredThousand) {
  for (int i = 50'000; i > 0; --i) {
    Add(i, i);
    Add(i, i - 1);
  }
  EXPECT_EQ(Groups(), std::vector<int>(100'000, 0));
}

TEST_F(LoweringTest, HintsMergeOnlyWithHintsAndNeverConflict) {
  Add(1, 0).pin = {1, 0};
  Add(1, 1);
  for (const int value : {1, 2}) {
    Member& hint = Add(1, value);
    hint.is_hint = true;
    hint.pin = {value, value};
  }
  Add(9, 2).is_hint = true;
  EXPECT_EQ(Groups(), (std::vector{0, 0, 1, 1, 1}));
  EXPECT_TRUE(Lower(module_).warnings.empty());
}

TEST_F(LoweringTest, RefusesDifferentShapes) {
  Add(1, 0);
  Add(1, 1).dims = {8};
  EXPECT_ERROR(Groups(), Code::kInvalidArgument,
               "shape (8, 32) at member:0 and one of shape (8) at member:1");
}

TEST_F(LoweringTest, RefusesAGroupAcrossAShardMap) {
  Add(1, 0);
  Add(1, 1, {.region = 4});
  EXPECT_ERROR(Groups(), Code::kInvalidArgument, "between its members at member:0 and member:1");
}

TEST_F(LoweringTest, AFunctionIsInTheShardMapThatCallsIt) {
  module_.calls = {{{.function = 1}, 2}, {{.region = 4}, 1}};
  Add(1, 0, {.region = 4});
  Add(1, 1, {.function = 2});
  EXPECT_EQ(Groups(), (std::vector{0, 0}));
  Add(1, 2);
  EXPECT_ERROR(Groups(), Code::kInvalidArgument, "crosses the boundary");
}

TEST_F(LoweringTest, RefusesAFunctionThatIsCalledOnBothSides) {
  module_.calls = {{{}, 1}, {{.region = 4}, 1}};
  Add(1, 0, {.function = 1});
  EXPECT_ERROR(Groups(), Code::kInvalidArgument, "the calls at call:0 and call:1");
}

TEST_F(LoweringTest, RefusesAShardMapInAFunctionThatIsCalledTwice) {
  module_.calls = {{{}, 1}, {{}, 1}};
  Add(1, 0, {.function = 1, .region = 4});
  EXPECT_ERROR(Groups(), Code::kInvalidArgument, "the calls at call:0 and call:1");
}

TEST_F(LoweringTest, IgnoresFunctionsThatMainNeverReaches) {
  module_.calls = {{{.function = 2}, 1}, {{}, 1}, {{.function = 3}, 3}};
  Add(1, 0, {.function = 7}).dims = {3};
  Add(1, 1, {.function = 1});
  Add(1, 2, {.function = 3, .region = 1});
  EXPECT_TRUE(Lower(module_).warnings.empty());
}

TEST_F(LoweringTest, CopiesTheArgumentOfARegion) {
  Add(1, 0, {.region = 0});
  Add(1, 1, {.region = 0}).is_region_argument = true;
  EXPECT_EQ(Lower(module_).copied, std::vector{1});
  EXPECT_TRUE(WarnsOnce("member:1 has an argument of a partly manual shard_map"));
}

TEST_F(LoweringTest, CopiesTheOnlyResult) {
  Add(1, 0).is_only_result = true;
  EXPECT_EQ(Lower(module_).copied, std::vector{0});
  EXPECT_TRUE(WarnsOnce("member:0 has the program's only result"));
}

TEST_F(LoweringTest, AnArrayCountsOnceHoweverManyOfItsDimensionsConflict) {
  for (int dim = 0; dim < 2; ++dim) {
    Add(dim, 2 * dim).pin = {1};
    Member& other = Add(dim, (2 * dim) + 1);
    other.pin = {2};
    other.array = 9;
  }
  EXPECT_TRUE(WarnsOnce("So 1.0 KiB"));
}

TEST_F(LoweringTest, OpenDimensionsAgreeWithAny) {
  Add(1, 0).pin = {1, kOpen};
  Add(1, 1).pin = {kOpen, 2};
  Add(1, 2).pin = {1, 2};
  EXPECT_TRUE(Lower(module_).warnings.empty());
  Add(1, 3).pin = {kOpen, 0};
  Add(1, 4).pin = {0, 0};
  EXPECT_TRUE(WarnsOnce("pin:1 and pin:3. So 2.0 KiB will be resharded"));
}

TEST_F(LoweringTest, PinsMeetThroughCopies) {
  Add(1, 0).pin = {1, 0};
  Add(1, 1);
  Add(2, 2).origin = 1;
  Add(2, 3).pin = {0, 1};
  EXPECT_EQ(Groups(), (std::vector{0, 0, 1, 1}));
  EXPECT_TRUE(WarnsOnce("pin:0 and pin:3"));
}

TEST_F(LoweringTest, WarnsOnceForAllThatTwoCallsMerge) {
  module_.calls = {{{.function = 1}, 2}, {{}, 1}, {{}, 1}, {{}, 1}};
  for (int i = 0; i < 4; ++i) Add(i / 2, i, {.function = 2});
  EXPECT_TRUE(WarnsOnce("member:0 is called twice, at call:1 and call:2"));
  EXPECT_TRUE(WarnsOnce("up to 4.0 KiB"));
}

TEST_F(LoweringTest, SumsUpWhatIsPastAFewWarnings) {
  for (int i = 0; i < 2 * (kMaxWarningsOfAKind + 3); ++i) Add(i / 2, i).pin = {i % 2, 0};
  const std::vector<Warning> warnings = Lower(module_).warnings;
  ASSERT_EQ(warnings.size(), kMaxWarningsOfAKind + 1);
  EXPECT_EQ(warnings.back().message,
            "3 more sharding groups tie values that are pinned differently, with 3.0 KiB in all.");
}

}  // namespace
}  // namespace pocketpod::sharding
