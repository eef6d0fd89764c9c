#ifndef XLA_PLUGIN_RUNTIME_BLOCK_RECYCLER_H_
#define XLA_PLUGIN_RUNTIME_BLOCK_RECYCLER_H_

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "xla_plugin/runtime/allocator.h"

namespace pocketpod {

// Lets a loop that drops large blocks and soon asks for the same sizes have them back, however
// large they are. Clearing fresh pages would take as long as filling them.
//
// A block is kept only if it took the place of one that had just been dropped, so a single use
// frees its memory at once. It is kept for a short while, in which the kernel may still take its
// pages. All methods are thread-safe.
class BlockRecycler : public std::enable_shared_from_this<BlockRecycler> {
 public:
  using Clock = std::chrono::steady_clock;

  explicit BlockRecycler(std::shared_ptr<Allocator> allocator,
                         Clock::duration keep_for = std::chrono::seconds(2))
      : allocator_(std::move(allocator)), keep_for_(keep_for) {}
  ~BlockRecycler() { Close(); }

  // Blocks may outlive the recycler. Throws if this machine has no room.
  Block Allocate(size_t bytes);

  // Frees the kept blocks, and keeps none from now on.
  void Close();

 private:
  struct Dropped {
    size_t bytes;
    Clock::time_point expiry;
    Block block;  // Null if only the size is remembered.
  };

  void NoteDropped(size_t bytes, Block block);
  void FreeOnExpiry();
  // Removes and returns the expired entries, for the caller to free unlocked. Requires the lock.
  std::list<Dropped> TakeExpired();

  const std::shared_ptr<Allocator> allocator_;
  const Clock::duration keep_for_;
  const pid_t pid_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Dropped> dropped_;  // The oldest comes first.
  bool is_closed_ = false;
  std::jthread thread_;  // The thread starts when the first block is kept.
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_BLOCK_RECYCLER_H_
