#include "xla_plugin/runtime/journal.h"

#include <algorithm>
#include <utility>

namespace pocketpod {

void RunStats::NoteHbm(int64_t bytes) {
  if (!is_open()) return;
  int64_t most = pending_bytes_.load();
  while (most < bytes && !pending_bytes_.compare_exchange_weak(most, bytes)) {
  }
}

void RunStats::NoteCall(int entry) {
  const std::scoped_lock lock(mutex_);
  auto& [calls, samples, calls_per_sample] = contents_;
  if (entry >= 0) {
    if (std::cmp_greater_equal(entry, calls.size())) calls.resize(entry + 1);
    ++calls[entry];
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

RunStats::Contents RunStats::Read() const {
  const std::scoped_lock lock(mutex_);
  Contents contents = contents_;
  if (const int64_t pending = pending_bytes_; pending > 0) contents.hbm_bytes.push_back(pending);
  return contents;
}

}  // namespace pocketpod
