#ifndef XLA_PLUGIN_RUNTIME_RUN_STATS_H_
#define XLA_PLUGIN_RUNTIME_RUN_STATS_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace pocketpod {

// How often a run has called each program, and how full HBM got on the way. It notes nothing until
// it is opened, and its size does not depend on the number of calls.
class RunStats {
 public:
  static constexpr int kMaxSamples = 512;

  struct Snapshot {
    // By ProgramInfo::stats_index.
    std::vector<int64_t> calls;
    // The most that any device held during each stretch of `calls_per_sample` calls.
    std::vector<int64_t> hbm_bytes;
    int64_t calls_per_sample = 1;
  };

  void Open() { is_open_ = true; }
  bool is_open() const { return is_open_.load(std::memory_order_relaxed); }

  // A device holds this much. That counts towards the next call.
  void RecordHbm(int64_t bytes);
  // `entry` is negative for a program that the report does not list.
  void RecordCall(int stats_index);

  // What has been noted since the last call makes a sample of its own.
  Snapshot Read() const;

 private:
  std::atomic<bool> is_open_ = false;
  std::atomic<int64_t> pending_bytes_ = 0;
  mutable std::mutex mutex_;
  Snapshot snapshot_;
  int64_t total_calls_ = 0;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_RUN_STATS_H_
