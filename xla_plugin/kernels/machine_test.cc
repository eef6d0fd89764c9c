#include "xla_plugin/kernels/machine.h"

#include <gtest/gtest.h>

#include <array>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/kernels/operations.h"

namespace pocketpod::kernels {
namespace {

constexpr int64_t kData = 0;
constexpr int64_t kSemaphores = 1;

View Bytes(int64_t start, int64_t size) { return {kData, {{8, {{16, start, size}}, {0}}}}; }
View Flag(int64_t index) { return {kSemaphores, {{kSemaphoreBits, {{2, index, 1}}, {0}}}}; }

class MachineTest : public testing::Test {
 protected:
  static constexpr int64_t kDevices = 12;

  MachineTest() : machine_({.axes = {{"x", kDevices}}}, {}) {
    machine_.buffers().Declare(kData, {.name = "data", .elements = 16, .element_bits = 8});
    machine_.buffers().Declare(
        kSemaphores,
        {.name = "flags", .elements = 2, .element_bits = kSemaphoreBits, .holds_semaphores = true});
  }

  uint8_t Load(int64_t at) {
    std::array<uint8_t, 1> byte = {};
    machine_.Load(Bytes(at, 1), byte);
    return byte[0];
  }

  Machine machine_;
};

TEST_F(MachineTest, DmasOnOneSemaphoreEndInTheOrderOfTheirStarts) {
  machine_.Store(Bytes(0, 2), std::array<uint8_t, 2>{5, 6});
  machine_.Start({Bytes(0, 1), Bytes(8, 1), {}, Flag(0), {}});
  machine_.Start({Bytes(1, 1), Bytes(9, 1), {}, Flag(0), {}});
  EXPECT_EQ(Load(0), 5);
  machine_.Wait(Flag(0), 1, false);
  EXPECT_EQ(Load(8), 5);
  EXPECT_ERROR(Load(9), Code::kInvalidArgument, "reads data on device (x=0) before the wait");
  EXPECT_ERROR(machine_.Finish(), Code::kInvalidArgument, "never awaited");
  machine_.Wait(Flag(0), 1, false);
  EXPECT_EQ(Load(9), 6);
  machine_.Finish();
}

TEST_F(MachineTest, WhatANeighbourSentAheadOutlivesTheEndOfAScope) {
  machine_.Store(Bytes(0, 1), std::array<uint8_t, 1>{7});
  machine_.Start({Bytes(0, 1), Bytes(3, 1), Flag(0), Flag(1), {.device = 1, .core = {}}});
  machine_.scheduler().Yield(2);
  machine_.Release(kData);
  machine_.Release(kSemaphores);
  machine_.Wait(Flag(1), 1, false);
  EXPECT_EQ(Load(3), 7);
}

TEST_F(MachineTest, ABlockedCoreResumesAfterItsSignal) {
  machine_.Wait(Flag(0), 2, true);
  std::vector<int64_t> order;
  for (int64_t label = machine_.scheduler().Yield(7); label == 1;) {
    order.push_back(machine_.place().core);
    if (order.back() < 3) machine_.Signal(Flag(0), 1, {.device = 0, .core = {}});
    label = machine_.scheduler().Yield(kEnd);
  }
  EXPECT_EQ(order.size(), kDevices - 1);
  EXPECT_EQ(machine_.place().core, 0);
  EXPECT_EQ(machine_.Poll(Flag(0)), 0);
  EXPECT_EQ(machine_.scheduler().Yield(kEnd), kEnd);
}

TEST_F(MachineTest, ADeadlockListsTheOddCoreOutAmongMany) {
  const Status status = Catch([&] {
    for (int64_t core = 0; core < kDevices; ++core) {
      machine_.place().line = core == kDevices - 1 ? "odd.py:2" : "usual.py:1";
      machine_.Wait(Flag(0), 1, true);
      machine_.scheduler().Yield(2);
    }
  });
  EXPECT_TRUE(IsError(status, Code::kInvalidArgument, "at odd.py:2 on device (x=11)"));
  EXPECT_TRUE(IsError(status, Code::kInvalidArgument, "4 more cores wait"));
}

TEST(RunTest, AMalformedCallIsAFaultAfterWhichAllReturnsZeros) {
  for (const std::string_view operation : {"load", "release", "of a later version"}) {
    kernels::Run run("", std::array<int64_t, 5>{0, 1, 1, 1, 1});
    std::array<uint8_t, 4> number = {};
    std::array<uint8_t, 64> text = {};
    run.Apply({"is_running", "", {}, {}, {number}});
    EXPECT_EQ(number[0], 1);
    run.Apply({operation, "", {3, 1, 8, 9}, {}, {}});
    run.Apply({"is_running", "", {}, {}, {number}});
    run.Apply({"finish", "", {}, {}, {text}});
    EXPECT_EQ(number[0], 0);
    EXPECT_NE(text[0], 0) << operation;
  }
}

}  // namespace
}  // namespace pocketpod::kernels
