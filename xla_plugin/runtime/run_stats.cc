#include "xla_plugin/runtime/run_stats.h"

#include <algorithm>
#include <utility>

namespace pocketpod {

void RunStats::RecordHbm(int64_t bytes) {
  if (!is_open()) return;
  int64_t most = pending_bytes_.load();
  while (most < bytes && !pending_bytes_.compare_exchange_weak(most, bytes)) {
  }
}

void RunStats::RecordCall(int stats_index) {
  const std::scoped_lock lock(mutex_);
  auto& [calls, samples, calls_per_sample] = snapshot_;
  if (stats_index >= 0) {
    if (std::cmp_greater_equal(stats_index, calls.size())) calls.resize(stats_index + 1);
    ++calls[stats_index];
  }
  if (total_calls_ == kMaxSamples * calls_per_sample) {
    for (size_t i = 0; i < kMaxSamples / 2; ++i) {
      samples[i] = std::max(samples[2 * i], samples[(2 * i) + 1]);
    }
    samples.resize(kMaxSamples / 2);
    calls_per_sample *= 2;
  }
  if (total_calls_++ % calls_per_sample == 0) samples.push_back(0);
  samples.back() = std::max(samples.back(), pending_bytes_.exchange(0));
}

RunStats::Snapshot RunStats::Read() const {
  const std::scoped_lock lock(mutex_);
  Snapshot snapshot = snapshot_;
  if (const int64_t pending = pending_bytes_; pending > 0) snapshot.hbm_bytes.push_back(pending);
  return snapshot;
}

}  // namespace pocketpod
