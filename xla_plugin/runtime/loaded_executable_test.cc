#include "xla_plugin/runtime/loaded_executable.h"

#include <gtest/gtest.h>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/runtime/fake_engine.h"

namespace pocketpod {
namespace {

class ExecutableTest : public testing::Test, public FakePod {
 protected:
  static const void* Address(const Sharded& array) { return array[0]->shard().Map().data; }

  std::shared_ptr<FakeProgram> increment_ = Adder();
  std::shared_ptr<FakeProgram> donating_ = Adder({.donates = true});
};

TEST_F(ExecutableTest, ImportsAnUploadOnceAndAResultNever) {
  const Sharded x = Shard(1);
  const Sharded y = Call(increment_, {&x});
  EXPECT_EQ(Firsts(Call(increment_, {&x})), (Ints{2, 12}));
  EXPECT_EQ(Firsts(Call(increment_, {&y})), (Ints{3, 13}));
  EXPECT_EQ(increment_->imports, 1);
}

TEST_F(ExecutableTest, TheEngineIsToldOfWatchedCallsAndCanWaitForTheirErrors) {
  const auto watched = Adder({.stats_index = 7, .is_watched = true});
  const Sharded x = Shard(1);
  const Sharded y = Call(increment_, {&x});
  const Sharded z = Call(watched, {&y});
  EXPECT_EQ(engine().noted_calls, (std::vector<std::pair<int, int64_t>>{{7, 2 * 512}}));

  watched->during_run = [] { throw Error(Code::kInternal, "the kernel has failed"); };
  EXPECT_EQ(Catch([&] { Call(watched, {&z}); }).code, Code::kInternal);
}

TEST_F(ExecutableTest, ReorderedOrReplacedShardsAreNotTakenForTheOldArray) {
  Sharded x = Shard(1);
  const Sharded y = Call(increment_, {&x});
  Sharded swapped;
  for (const int d : {0, 1}) swapped.push_back(y[1 - d]->CopyTo(client.memory(d)));
  EXPECT_EQ(Firsts(Call(increment_, {&swapped})), (Ints{13, 3}));

  x[1] = Upload(Ints(4, 100), 1);
  EXPECT_EQ(Firsts(Call(increment_, {&x})), (Ints{2, 101}));
}

TEST_F(ExecutableTest, AResultWithAnUnexpectedLayoutIdIsImportedByWhatWaitedForIt) {
  const auto other_layout = Adder({.may_block = true});
  Event go;
  other_layout->during_run = [&] { go.Wait(); };
  other_layout->result_layout_override = 99;
  const Sharded x = Shard(1);
  const Sharded y = Call(other_layout, {&x});
  const Sharded z = Call(increment_, {&y});
  go.Set();
  EXPECT_EQ(Firsts(z), (Ints{3, 13}));
  EXPECT_EQ(increment_->imports, 1);
}

TEST_F(ExecutableTest, DonationReusesMemoryThatNothingElseSees) {
  const Sharded x = Shard(0);
  const Sharded y = Call(increment_, {&x});
  const void* address = Address(y);
  const Sharded z = Call(donating_, {&y});
  EXPECT_EQ(Address(z), address);
  EXPECT_TRUE(y[0]->is_deleted());
  EXPECT_EQ(client.memory(0).account().stats().peak_bytes_in_use, (2 * 512) + 123);
}

TEST_F(ExecutableTest, DonationSparesCopiesExternalReferencesAndKeptArguments) {
  const Sharded x = Shard(0);
  const Sharded copied = Call(increment_, {&x});
  const auto copy = copied[1]->CopyTo(client.memory(3));
  EXPECT_EQ(Firsts(Call(donating_, {&copied})), (Ints{2, 12}));
  EXPECT_EQ(Read(*copy)[0], 11);

  const Sharded referenced = Call(increment_, {&x});
  referenced[0]->AddExternalReference();
  const auto* values = reinterpret_cast<const int32_t*>(referenced[0]->Expose().data);
  Call(donating_, {&referenced});
  EXPECT_EQ(values[0], 1);

  const Sharded kept = Call(increment_, {&x});
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(Firsts(Call(donating_, {&kept}, std::vector<int64_t>{0})), (Ints{2, 12}));
  }
}

TEST_F(ExecutableTest, ARefusedCallLeavesItsArgumentsAlone) {
  const auto add = Adder({.parameters = 2, .donates = true});
  const Sharded x = Shard(1);
  Sharded other = Shard(2);
  EXPECT_ERROR(Call(add, {&x, &x}), Code::kInvalidArgument, "arguments 0 and 1 of add");
  EXPECT_ERROR(Call(add, {&x}), Code::kInvalidArgument, "takes 2 arguments");
  other[1] = Upload(Ints(5), 1);
  EXPECT_ERROR(Call(add, {&x, &other}), Code::kInvalidArgument, "is s32[5], not s32[4]");
  other[1] = Upload(Ints(4), 2);
  EXPECT_ERROR(Call(add, {&x, &other}), Code::kInvalidArgument, "on device 2, not on device 1");
  other[0]->Delete();
  EXPECT_ERROR(Call(add, {&x, &other}), Code::kInvalidArgument, "deleted");
  EXPECT_EQ(Firsts(x), (Ints{1, 11}));
}

TEST_F(ExecutableTest, AnErrorReachesWhatDependsOnIt) {
  Sharded x = Shard(1);
  x[1] = Client::Poisoned({Code::kDataLoss, "bad shard"}, VectorShape(4), client.memory(1));
  const Sharded y = Call(increment_, {&x});
  const Sharded z = Call(increment_, {&y});
  EXPECT_ERROR(Read(*z[0]->CopyTo(client.memory(2))), Code::kDataLoss, "bad shard");
  EXPECT_EQ(increment_->runs, 0);
}

}  // namespace
}  // namespace pocketpod
