#ifndef XLA_PLUGIN_KERNELS_SEMAPHORE_H_
#define XLA_PLUGIN_KERNELS_SEMAPHORE_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <utility>

#include "xla_plugin/kernels/place.h"
#include "xla_plugin/kernels/view.h"

namespace pocketpod::kernels {

// The source or the destination of a DMA. The data is copied as soon as the DMA starts, but the
// kernel may not count on that until it has awaited the DMA.
struct DmaEnd {
  Footprint footprint;
  // A phrase such as "the DMA from x_ref to buffer".
  std::string dma;
  Place started;
  bool is_awaited = false;
  // For a source, this is the DMA's other end.
  std::shared_ptr<const DmaEnd> destination;
};

// The ends of DMAs that lie in one buffer.
class DmaEnds {
 public:
  void Add(std::shared_ptr<const DmaEnd> end);

  // Returns one that overlaps the view and has not been awaited, or null. Another core cannot see
  // the sender's wait, so for a `remote` access a source is also free once its data has arrived.
  const DmaEnd* FindInFlight(const View& view, bool is_remote);

 private:
  std::deque<std::shared_ptr<const DmaEnd>> ends_;
};

// A counter, to which a signal adds its amount and a DMA its number of bytes.
class Semaphore {
 public:
  int64_t count() const { return added_ - taken_; }
  const Place& last_signal() const { return last_signal_; }

  void Signal(int64_t amount, const Place& place);

  // Makes `end` count as awaited once everything that has been signalled so far is taken. DMAs that
  // share a semaphore thus end in the order of their starts, which is one that a chip may choose.
  void Guard(std::shared_ptr<DmaEnd> end);

  // Takes `amount` off the count, unless that is too low.
  bool TryTake(int64_t amount);

  // Returns the oldest DMA that has not been awaited, or null.
  const DmaEnd* FirstInFlight() const;

 private:
  int64_t added_ = 0;
  int64_t taken_ = 0;
  Place last_signal_;
  // Each end comes with the value of `taken_` at which it has been awaited.
  std::deque<std::pair<int64_t, std::shared_ptr<DmaEnd>>> guarded_;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_SEMAPHORE_H_
