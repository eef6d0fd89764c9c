#include "xla_plugin/sharding/ties.h"

#include <gtest/gtest.h>

namespace pocketpod::sharding {
namespace {

using Groups = std::vector<std::vector<Part>>;

Groups Plan(const std::vector<std::vector<int>>& labels) { return PlanTies(labels); }

TEST(TiesTest, ArraysWithTheSameLabelsNeedNoReduction) {
  EXPECT_EQ(Plan({{0, 1}, {0, 1}, {0, 1}}), (Groups{{{0}, {1}, {2}}}));
}

TEST(TiesTest, VectorsJoinTheDimensionsThatHaveTheirLabels) {
  EXPECT_EQ(Plan({{0, 1}, {1}, {0}, {1}}), (Groups{{{0, 0}, {2}}, {{0, 1}, {1}, {3}}}));
}

TEST(TiesTest, ATransposeIsTiedByEachDimension) {
  EXPECT_EQ(Plan({{0, 1}, {1, 0}}), (Groups{{{0, 0}, {1, 1}}, {{0, 1}, {1, 0}}}));
}

TEST(TiesTest, OnlyOneOfEqualArraysIsReduced) {
  EXPECT_EQ(Plan({{0, 1}, {0, 1}, {1}}), (Groups{{{0}, {1}}, {{0, 1}, {2}}}));
}

TEST(TiesTest, ScalarsAndLabelsThatOccurOnceTieNothing) {
  EXPECT_EQ(Plan({{}, {}, {0, 1}, {2}}), Groups{});
}

}  // namespace
}  // namespace pocketpod::sharding
