#ifndef XLA_PLUGIN_KERNELS_EARLY_READS_H_
#define XLA_PLUGIN_KERNELS_EARLY_READS_H_

#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "xla_plugin/kernels/place.h"
#include "xla_plugin/kernels/semaphore.h"
#include "xla_plugin/kernels/view.h"

namespace pocketpod::kernels {

// Finds where a core has read the destination of another's DMA even before that was started.
//
// A core may well read a buffer that a neighbour fills next, if it tells the neighbour when it is
// done. So this is a race only if the core sends nothing between the read and its wait for the DMA.
class EarlyReads {
 public:
  struct Race {
    int64_t buffer;
    Place read;
    std::shared_ptr<const DmaEnd> end;
  };

  void NoteRead(const View& view, const Place& place) {
    if (reads_.size() == kMostReads) reads_.pop_front();
    reads_.emplace_back(view, place);
  }

  void NoteArrival(int64_t buffer, const std::shared_ptr<const DmaEnd>& end) {
    for (const auto& [view, place] : reads_) {
      if (view.buffer != buffer || !end->footprint.Overlaps(Footprint(view))) continue;
      suspects_.push_back({buffer, place, end});
      return;
    }
  }

  // Is called when the core sends something, or has ended. Returns a race if there was one.
  std::optional<Race> Settle() {
    reads_.clear();
    for (Race& suspect : std::exchange(suspects_, {})) {
      if (suspect.end->is_awaited) return std::move(suspect);
    }
    return std::nullopt;
  }

 private:
  static constexpr size_t kMostReads = 64;

  std::deque<std::pair<View, Place>> reads_;
  std::vector<Race> suspects_;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_EARLY_READS_H_
