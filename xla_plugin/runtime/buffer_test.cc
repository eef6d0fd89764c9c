#include "xla_plugin/runtime/buffer.h"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

#include "xla_plugin/base/testing.h"
#include "xla_plugin/runtime/fake_engine.h"
#include "xla_plugin/runtime/transfer_manager.h"
#include "xla_plugin/runtime/upload_batch.h"

namespace pocketpod {
namespace {

class BufferTest : public testing::Test, public FakePod {
 protected:
  MemoryStats Stats(int device) { return client.memory(device).account().stats(); }
};

TEST_F(BufferTest, CopiesShareStorageButEachDeviceIsCharged) {
  const auto original = Upload({1, 2, 3});
  const auto copy = original->CopyTo(client.memory(1));
  const auto offloaded = original->CopyTo(client.memory(1, MemoryKind::kPinnedHost));
  EXPECT_EQ(copy->shard().storage, original->shard().storage);
  EXPECT_EQ(Stats(1).bytes_in_use, 512);

  original->Delete();
  EXPECT_EQ(Read(*copy), (Ints{1, 2, 3}));
  EXPECT_EQ(Stats(0).bytes_in_use, 0);
  EXPECT_EQ(Stats(0).peak_bytes_in_use, 512);
  EXPECT_ERROR(Read(*original), Code::kInvalidArgument, "deleted");
}

TEST_F(BufferTest, ReplicasAreStoredOnceUnlessTheSourceChanged) {
  Ints values(1000, 5);
  const auto first = Upload(values, 0);
  const auto second = Upload(values, 1);
  values.back() = 6;
  const auto third = Upload(values, 2);
  EXPECT_EQ(second->shard().storage, first->shard().storage);
  EXPECT_EQ(Read(*second), Ints(1000, 5));
  EXPECT_EQ(Read(*third), values);
}

TEST_F(BufferTest, ABatchTrustsOnlyTheMemoryThatItCoversAndOnlyWhileItLasts) {
  Ints unchanging(4, 1);
  Ints other(4, 1);
  std::unique_ptr<Buffer> first;
  {
    const std::vector ranges = {std::as_bytes(std::span(unchanging))};
    const UploadBatch batch(ranges);
    first = Upload(unchanging, 0);
    EXPECT_EQ(Upload(unchanging, 1)->shard().storage, first->shard().storage);
    const auto before = Upload(other);
    other[0] = 2;
    EXPECT_EQ(Read(*Upload(other)), other);
  }
  unchanging[0] = 3;
  EXPECT_EQ(Read(*Upload(unchanging)), unchanging);
  EXPECT_EQ(Read(*first), Ints(4, 1));
}

TEST_F(BufferTest, AWriteThroughAnExposedAddressShowsInNoOtherArray) {
  const Ints values(1000, 5);
  const auto exposed = Upload(values);
  const auto earlier_copy = exposed->CopyTo(client.memory(1));
  const std::byte* address = exposed->Expose().data;
  const auto later_copy = exposed->CopyTo(client.memory(2));
  const auto later_upload = Upload(values, 3);

  *const_cast<std::byte*>(address) = std::byte{9};
  EXPECT_EQ(exposed->Expose().data, address);
  EXPECT_EQ(Read(*exposed)[0], 9);
  for (const Buffer* other : {earlier_copy.get(), later_copy.get(), later_upload.get()}) {
    EXPECT_EQ(Read(*other), values);
  }
}

TEST_F(BufferTest, AnExternalReferenceOutlivesDeletion) {
  const auto buffer = Upload({7});
  buffer->AddExternalReference();
  const std::weak_ptr<Storage> storage = buffer->shard().storage;
  buffer->Delete();
  EXPECT_FALSE(storage.expired());
  buffer->RemoveExternalReference();
  EXPECT_TRUE(storage.expired());
  EXPECT_ERROR(buffer->RemoveExternalReference(), Code::kFailedPrecondition, "no external");
}

// Exposes every second element of six, as a tile of a larger array would.
class EverySecond : public Contents {
 public:
  EverySecond() : Contents(ArrayLayoutId{7}) {}

 private:
  View Map(int /*shard_index*/) const override {
    return {{reinterpret_cast<const std::byte*>(values_.data()), {8}}, nullptr};
  }
  Ints values_ = {0, 1, 2, 3, 4, 5};
};

TEST_F(BufferTest, AStridedShardIsMadeDenseForRawAccess) {
  auto storage = std::make_shared<Storage>(ArrayLayoutId{7}, Event::Finished(), Event::Finished());
  storage->Place(std::make_unique<EverySecond>());
  Buffer buffer(client.memory(0), std::make_shared<Shape>(VectorShape(3)), {storage});
  Ints tail(2);
  EXPECT_TRUE(buffer.ReadRaw(4, std::as_writable_bytes(std::span(tail)))->Wait().ok());
  EXPECT_EQ(tail, (Ints{2, 4}));
  EXPECT_EQ(reinterpret_cast<const int32_t*>(buffer.Expose().data)[2], 4);
  EXPECT_ERROR(buffer.ReadRaw(8, std::as_writable_bytes(std::span(tail))), Code::kInvalidArgument,
               "8 bytes at offset 8");
}

TEST_F(BufferTest, ATransferIsUsableBeforeItArrives) {
  TransferManager transfer(client.memory(0), {VectorShape(2)});
  const auto buffer = transfer.Retrieve(0);
  const auto copy = buffer->CopyTo(client.memory(1));
  const Ints values = {8, 9};
  const auto bytes = std::as_bytes(std::span(values));
  transfer.Write(0, 4, bytes.last(4), /*last=*/false);
  EXPECT_FALSE(copy->ready()->is_set());

  const std::jthread sender([&] { transfer.Write(0, 0, bytes.first(4), /*last=*/true); });
  EXPECT_EQ(Read(*copy), values);
  EXPECT_ERROR(transfer.Write(0, 0, bytes, true), Code::kFailedPrecondition, "already complete");
  EXPECT_ERROR(transfer.Write(0, 1, bytes, true), Code::kInvalidArgument, "at offset 1");
  EXPECT_ERROR(transfer.Retrieve(1), Code::kInvalidArgument, "no buffer 1");
}

TEST_F(BufferTest, AFailedOrAbandonedTransferFailsItsReaders) {
  Sharded buffers;
  {
    TransferManager transfer(client.memory(0), {VectorShape(0), VectorShape(2)});
    for (const int index : {0, 1}) buffers.push_back(transfer.Retrieve(index));
    transfer.Fail(0, {Code::kUnavailable, "peer is gone"});
  }
  EXPECT_ERROR(Read(*buffers[0]), Code::kUnavailable, "peer is gone");
  EXPECT_ERROR(Read(*buffers[1]), Code::kAborted, "before this array had arrived");
}

TEST(InterruptTest, AWaitForAnAddressEndsAndLeavesTheArrayGood) {
  FakePod pod;
  const auto program = FakePod::Adder();
  program->gate = std::make_shared<Event>();
  const Sharded x = pod.Shard(1);
  const Sharded pending = pod.Call(program, {&x});
  pod.engine().is_interrupted = true;
  EXPECT_ERROR(pending[0]->Expose(), Code::kCancelled, "Interrupted");
  program->gate->Set();
  EXPECT_EQ(FakePod::Firsts(pending), (Ints{2, 12}));
}

}  // namespace
}  // namespace pocketpod
