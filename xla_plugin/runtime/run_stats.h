#ifndef XLA_PLUGIN_RUNTIME_RUN_STATS_H_
#define XLA_PLUGIN_RUNTIME_RUN_STATS_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace pocketpod {

// Records how often a run has called each program, and its HBM use over time. It records nothing
// until it is opened, and its size does not depend on the number of calls.
class RunStats {
 public:
  static constexpr int kMaxSamples = 512;

  struct Snapshot {
    // The number of calls of each program, indexed by ProgramInfo::stats_index.
    std::vector<int64_t> calls;
    // The peak HBM use of any device during each stretch of `calls_per_sample` calls.
    std::vector<int64_t> hbm_bytes;
    int64_t calls_per_sample = 1;
  };

  void Open() { is_open_ = true; }
  bool is_open() const { return is_open_.load(std::memory_order_relaxed); }

  // Records that a device holds `bytes`, which count towards the next call's sample.
  void RecordHbm(int64_t bytes);
  // Records a call. `stats_index` is negative for a program that the report does not list.
  void RecordCall(int stats_index);

  // Returns the figures so far. HBM use recorded since the last call makes a sample of its own.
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
