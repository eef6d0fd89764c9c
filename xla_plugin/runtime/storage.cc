#include "xla_plugin/runtime/storage.h"

namespace pocketpod {
namespace {

class BlockContents : public Contents {
 public:
  BlockContents(Block block, Strides strides)
      : Contents(kPluginMemory), block_(std::move(block)), strides_(std::move(strides)) {}

  View Map(int /*shard_index*/) const override { return {{block_.get(), strides_}, block_}; }

 private:
  Block block_;
  Strides strides_;
};

}  // namespace

std::shared_ptr<Storage> Storage::InBlock(Block block, const Shape& shape,
                                          const std::shared_ptr<Event>& ready) {
  auto storage = std::make_shared<Storage>(kPluginMemory, ready, ready);
  storage->Place(std::make_unique<BlockContents>(std::move(block), shape.strides()));
  return storage;
}

bool Storage::TryClaim(Use use) {
  Use before = Use::kPrivate;
  return use_.compare_exchange_strong(before, use) || before == use;
}

View ShardRef::Map(Reader reader) const {
  ThrowIfError(storage->ready()->status());
  storage->contents().CheckRead(reader);
  View view = storage->contents().Map(index);
  view.owner = std::make_shared<std::pair<ShardRef, decltype(view.owner)>>(*this, view.owner);
  return view;
}

View Densify(View view, const Shape& shape, Allocator& allocator) {
  if (IsDense(view, shape)) return view;
  const Block block = allocator.Allocate(shape.bytes());
  CopyToDense(view, shape, block.get());
  return {{block.get(), shape.strides()}, block, /*in_place=*/false};
}

}  // namespace pocketpod
