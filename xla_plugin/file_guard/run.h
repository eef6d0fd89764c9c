#ifndef XLA_PLUGIN_FILE_GUARD_RUN_H_
#define XLA_PLUGIN_FILE_GUARD_RUN_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "xla_plugin/file_guard/path.h"

namespace pocketpod::file_guard {

// A set of hashes that needs no lock, so a process may fork or die at any time. When it is nearly
// full, a new key takes an old one's place.
class SharedSet {
 public:
  void Insert(std::string_view key);
  bool Contains(std::string_view key) const;

 private:
  static constexpr size_t kBuckets = size_t{1} << 15;
  static constexpr size_t kBucketSize = 16;

  std::array<std::array<std::atomic<uint64_t>, kBucketSize>, kBuckets> buckets_;
};

// The state that the processes of one dry run share. It lives in System V shared memory, which a
// child can find by a number, and which goes away with the last of them.
struct Run {
  // Returns the run that has this start and id. If it is gone, this makes another, with a new id.
  // Returns null if there is no memory for that.
  static Run* Join(int64_t start, int id);

  // The run's start, in nanoseconds of CLOCK_REALTIME.
  int64_t start;
  int id;
  Path starting_folder;
  // The file to which each of `new_names` is appended, with a null byte after it. It may be empty.
  Path journal;

  // Time stamps do not always tell a file's age. A chmod makes an old file look new on overlayfs,
  // and wherever there are no birth times. A file server whose clock is late makes a new one look
  // old. So the run notes the old files that it touches, and the names that it makes. An old file
  // is noted by its inode and by its name, since overlayfs may give it another inode.
  SharedSet old_files;
  SharedSet new_names;
};

}  // namespace pocketpod::file_guard

#endif  // XLA_PLUGIN_FILE_GUARD_RUN_H_
