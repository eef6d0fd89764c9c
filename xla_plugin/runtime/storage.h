// What buffers are made of. docs/architecture.md has the whole picture.

#ifndef XLA_PLUGIN_RUNTIME_STORAGE_H_
#define XLA_PLUGIN_RUNTIME_STORAGE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "xla_plugin/runtime/allocator.h"
#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/shape.h"
#include "xla_plugin/runtime/strided.h"

namespace pocketpod {

// One device's part of an array, readable for as long as the view lives.
struct View : StridedArray {
  std::shared_ptr<const void> owner;
  // False if the memory is a copy made for this view, or if other pieces overlap it.
  bool in_place = true;
};

// Names a kind of engine array: the number of pieces, their shape, and where each lies. A program
// takes an array of its parameter's form as it is. Only the engine knows more about a form.
using ArrayLayoutId = int64_t;
inline constexpr ArrayLayoutId kPluginMemory = -1;
inline constexpr ArrayLayoutId kUncomputed = -2;

// Who is about to see an array's values.
enum class Reader : uint8_t { kThisProcess, kTransfer };

// Values, in a piece for each device: plugin memory, or an array of the engine's.
class Contents {
 public:
  explicit Contents(ArrayLayoutId layout_id) : layout_id_(layout_id) {}
  virtual ~Contents() = default;

  ArrayLayoutId layout_id() const { return layout_id_; }

  // Throws if `reader` must not see the values.
  virtual void CheckRead(Reader /*reader*/) const {}

  // Called only once the values are ready.
  virtual View Map(int shard_index) const = 0;

 private:
  ArrayLayoutId layout_id_;
};

// Immutable values that any number of buffers share, and that may be yet to come.
class Storage {
 public:
  // For a launch to fill. It calls Place and sets `placed`, and sets `ready` once it has run.
  Storage(ArrayLayoutId layout_id, std::shared_ptr<Event> placed, std::shared_ptr<Event> ready,
          std::shared_ptr<const std::string> name = nullptr)
      : layout_id_(layout_id),
        placed_(std::move(placed)),
        ready_(std::move(ready)),
        name_(std::move(name)) {}

  // A single piece, dense in `block`, which holds its values once `ready` is set.
  static std::shared_ptr<Storage> InBlock(Block block, const Shape& shape,
                                          const std::shared_ptr<Event>& ready = Event::Finished());

  // Until the contents are placed, the one that they are expected to have.
  ArrayLayoutId layout_id() const { return layout_id_; }

  // Such as "result['w'] of jit_init", or nothing.
  std::string name() const { return name_ ? *name_ : ""; }

  // Once this is set without an error, the engine can take the contents and do the waiting.
  const std::shared_ptr<Event>& placed() const { return placed_; }
  const std::shared_ptr<Event>& ready() const { return ready_; }

  void Place(std::unique_ptr<Contents> contents) {
    layout_id_ = contents->layout_id();
    contents_ = std::move(contents);
  }
  const Contents& contents() const { return *contents_; }

  // Whoever holds an address may write through it, and a write must not show in a copy. So storage
  // is shared between arrays or has its address handed out, never both: the first claim wins.
  bool TryShare() { return TryClaim(Use::kShared); }
  bool TryExpose() { return TryClaim(Use::kExposed); }

 private:
  enum class Use : uint8_t { kPrivate, kShared, kExposed };

  bool TryClaim(Use use);

  std::atomic<ArrayLayoutId> layout_id_;
  std::shared_ptr<Event> placed_;
  std::shared_ptr<Event> ready_;
  std::shared_ptr<const std::string> name_;
  std::unique_ptr<Contents> contents_;
  std::atomic<Use> use_ = Use::kPrivate;
};

// The part of a storage that one buffer sees. A storage that has no window but those of a launch's
// donated buffers is that launch's to overwrite, so whatever reads a storage holds a window.
struct ShardRef {
  std::shared_ptr<Storage> storage;
  int index = 0;

  // Requires storage that is ready, and throws its error. The view holds the window.
  View Map(Reader reader = Reader::kThisProcess) const;
};

// `view`, dense in the layout of `shape`, in a copy if it has to be.
View Densify(View view, const Shape& shape, Allocator& allocator);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_STORAGE_H_
