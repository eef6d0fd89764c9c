#include "xla_plugin/runtime/launch_queue.h"

#include <gtest/gtest.h>

#include <chrono>
#include <latch>
#include <thread>
#include <vector>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/runtime/fake_engine.h"
#include "xla_plugin/runtime/transfer_manager.h"

namespace pocketpod {
namespace {

class LaunchQueueTest : public testing::Test, public FakePod {
 protected:
  // Returns an array whose second shard arrives when Deliver is called.
  Sharded Pending() {
    Sharded array = Shard(0);
    array[1] = transfer_.Retrieve(0);
    return array;
  }
  void Deliver() {
    transfer_.Write(0, 0, std::as_bytes(std::span<const int32_t>(Ints(4, 10))), true);
  }

 private:
  TransferManager transfer_{client.memory(1), {VectorShape(4)}};
};

TEST_F(LaunchQueueTest, StartsOnTheCallersThreadWhenItCan) {
  const auto program = Adder();
  std::thread::id ran_on;
  program->during_run = [&] { ran_on = std::this_thread::get_id(); };
  const Sharded x = Shard(0);
  EXPECT_TRUE(Call(program, {&x})[0]->ready()->is_set());
  EXPECT_EQ(ran_on, std::this_thread::get_id());
}

TEST_F(LaunchQueueTest, NeverWaitsForAnInputAndKeepsTheOrder) {
  const auto program = Adder({.donates = true});
  Sharded x = Pending();
  for (int i = 0; i < 100; ++i) x = Call(program, {&x});
  const Sharded ready = Shard(0);
  const Sharded independent = Call(program, {&ready});
  EXPECT_EQ(program->runs, 0);

  Deliver();
  EXPECT_EQ(Firsts(independent), (Ints{1, 11}));
  EXPECT_EQ(program->runs, 101);
  EXPECT_EQ(Firsts(x), (Ints{100, 110}));
  EXPECT_EQ(program->imports, 2);
}

TEST_F(LaunchQueueTest, AWaitingReaderKeepsItsInputFromAnotherThreadsDonation) {
  const Sharded x = Shard(0);
  const Sharded y = Call(Adder(), {&x});
  const Sharded late = Pending();
  const Sharded sum = Call(Adder({.parameters = 2}), {&y, &late});
  std::jthread([&] {
    EXPECT_EQ(Firsts(Call(Adder({.donates = true}), {&y})), (Ints{2, 12}));
  }).join();
  Deliver();
  EXPECT_EQ(Firsts(sum), (Ints{2, 22}));
}

TEST_F(LaunchQueueTest, CapsTheLaunchesInFlight) {
  const auto program = Adder();
  program->gate = std::make_shared<Event>();
  Sharded x = Shard(0);
  for (int i = 0; i < 30; ++i) x = Call(program, {&x});
  EXPECT_EQ(program->runs, LaunchQueue::kMaxInFlight);
  program->gate->Set();
  EXPECT_EQ(Firsts(x), (Ints{30, 40}));
}

TEST_F(LaunchQueueTest, ACallbackCanLaunchWhileAllElseWaitsForIt) {
  const auto slow = Adder();
  slow->gate = std::make_shared<Event>();
  const auto calling_back = Adder({.may_block = true});
  const Sharded x = Shard(0);
  calling_back->during_run = [&] {
    EXPECT_EQ(Firsts(Call(Adder(), {&x})), (Ints{1, 11}));
    slow->gate->Set();
  };
  for (int i = 1; i < LaunchQueue::kMaxInFlight; ++i) Call(slow, {&x});
  EXPECT_EQ(Firsts(Call(calling_back, {&x})), (Ints{1, 11}));
}

TEST_F(LaunchQueueTest, AFailedRunFailsItsResults) {
  const auto failing = Adder();
  failing->gate = Event::Finished({Code::kInternal, "it broke"});
  const Sharded x = Shard(0);
  EXPECT_ERROR(Firsts(Call(failing, {&x})), Code::kInternal, "it broke");

  const auto refusing = Adder();
  refusing->during_run = [] { throw Error(Code::kResourceExhausted, "too big"); };
  ASSERT_TRUE(runtime.queue().AwaitIdle(std::chrono::minutes(1)));
  EXPECT_ERROR(Call(refusing, {&x}), Code::kResourceExhausted, "too big");
  const Sharded late = Pending();
  const Sharded queued = Call(refusing, {&late});
  Deliver();
  EXPECT_ERROR(Firsts(queued), Code::kResourceExhausted, "too big");
}

TEST_F(LaunchQueueTest, ClosingCancelsOnlyWhatCanNeverStart) {
  const auto program = Adder();
  program->gate = std::make_shared<Event>();
  const Sharded x = Shard(0);
  Sharded running = Shard(0);
  for (int i = 0; i < 20; ++i) running = Call(program, {&running});
  const Sharded late = Pending();
  const Sharded waiting = Call(program, {&late});

  runtime.queue().Close(/*cancel=*/false);
  EXPECT_ERROR(Call(program, {&x}), Code::kCancelled, "exiting");
  EXPECT_FALSE(runtime.queue().AwaitIdle(std::chrono::milliseconds(1)));
  program->gate->Set();
  while (!runtime.queue().AwaitIdle(std::chrono::milliseconds(1))) {
    runtime.queue().Close(/*cancel=*/false);
  }
  EXPECT_EQ(Firsts(running), (Ints{20, 30}));
  EXPECT_ERROR(Firsts(waiting), Code::kCancelled, "exited before");
}

TEST_F(LaunchQueueTest, ACallbackLiftsTheCapOnlySoFar) {
  const auto calling_back = Adder({.may_block = true});
  const auto program = Adder();
  program->gate = std::make_shared<Event>();
  const Sharded x = Shard(0);
  calling_back->during_run = [&] {
    std::latch submitted(40);
    std::vector<std::jthread> threads(40);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        Call(program, {&x});
        submitted.arrive_and_wait();  // Keeps the thread's id, and so its lane, from being reused.
      });
    }
    threads.clear();
    EXPECT_EQ(program->runs, LaunchQueue::kMaxInFlightForCallbacks - 1);
    program->gate->Set();
  };
  EXPECT_EQ(Firsts(Call(calling_back, {&x})), (Ints{1, 11}));
}

TEST_F(LaunchQueueTest, WithoutWorkersTheCallerRunsItsLaunch) {
  const auto program = Adder({.may_block = true});
  program->gate = Event::Finished();
  runtime.queue().ForgetWorkers();
  const Sharded x = Shard(0);
  EXPECT_TRUE(Call(program, {&x})[0]->ready()->is_set());
  const Sharded late = Pending();
  EXPECT_ERROR(Call(program, {&late}), Code::kFailedPrecondition, "'spawn'");
}

TEST_F(LaunchQueueTest, ManyThreadsShareAnInputAndTheProgram) {
  const auto add = Adder({.parameters = 2, .donates = true});
  add->gate = Event::Finished();
  const Sharded shared = Shard(1);
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      Sharded x = Shard(0);
      for (int i = 0; i < 200; ++i) {
        const auto snapshot = i % 7 == 0 ? x[0]->CopyTo(client.memory(2)) : nullptr;
        x = Call(add, {&x, &shared});
        if (snapshot) {
          EXPECT_EQ(Read(*snapshot)[0], 2 * i);
        }
      }
      EXPECT_EQ(Firsts(x), (Ints{400, 10 + (200 * 12)}));
    });
  }
}

}  // namespace
}  // namespace pocketpod
