#ifndef XLA_PLUGIN_KERNELS_MACHINE_H_
#define XLA_PLUGIN_KERNELS_MACHINE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "xla_plugin/kernels/buffers.h"
#include "xla_plugin/kernels/early_reads.h"
#include "xla_plugin/kernels/place.h"
#include "xla_plugin/kernels/scheduler.h"
#include "xla_plugin/kernels/view.h"

namespace pocketpod::kernels {

// Which mistakes are faults. A deadlock always is one.
struct Checks {
  bool bounds = true;
  // These are accesses that race with a DMA, and output blocks that are visited again.
  bool hazards = true;
  bool leftover_signals = true;
};

// Whom a DMA or a signal goes to. What is not given is the sender's own.
struct Target {
  std::optional<int64_t> device;
  std::optional<int64_t> core;
};

struct Dma {
  View source;
  View destination;
  // Without this, the destination's semaphore stands for both ends.
  std::optional<View> source_semaphore;
  View destination_semaphore;
  Target target;
};

// The memories, DMA engines and semaphores of the TensorCores that run one call of a kernel. The
// arithmetic and the control flow are XLA's, whose code calls this for the current core. Each
// method throws an Error for a mistake in the kernel.
class Machine {
 public:
  Machine(Mesh mesh, Checks checks);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

  const Mesh& mesh() const { return mesh_; }
  const Checks& checks() const { return checks_; }
  Buffers& buffers() { return buffers_; }
  Scheduler& scheduler() { return scheduler_; }

  // The current core's line and grid step, which the caller keeps up to date.
  Place& place() { return places_[scheduler_.current()]; }
  std::string Where() { return mesh_.Describe(place()); }

  // A masked access is not checked, since only XLA knows which of its elements count.
  void Load(const View& view, std::span<uint8_t> out, bool is_masked = false);
  void Store(const View& view, std::span<const uint8_t> in, bool is_masked = false);

  void Start(const Dma& dma);
  void Signal(const View& semaphore, int64_t amount, const Target& target);
  int64_t Poll(const View& semaphore);

  // If the count is too low, that is a deadlock, unless the core is about to yield to others.
  void Wait(const View& semaphore, int64_t amount, bool yields);

  // Ends the scope of a buffer on the current core.
  void Release(int64_t buffer);

  // Makes the checks that are due when all cores have ended.
  void Finish();

  // These return a core's instance of the view's buffer, and fault if a DMA is in the way.
  Instance& ForReading(const View& view, int64_t core);
  Instance& ForWriting(const View& view, int64_t core);

 private:
  int64_t Resolve(const Target& target);
  void RequireInBounds(const View& view, std::string_view access);
  void RequireNoDma(DmaEnds& ends, const View& view, std::string_view access,
                    bool is_remote = false);
  void RequireNoEarlyRead(int64_t core);
  [[noreturn]] void ReportRace(std::string_view access, int64_t buffer, const Place& place,
                               const DmaEnd& end) const;
  int64_t IndexOf(const View& semaphore);
  Semaphore& FindSemaphore(const View& semaphore, int64_t core);

  Mesh mesh_;
  Checks checks_;
  Buffers buffers_;
  Scheduler scheduler_;
  // These have an entry for each core.
  std::vector<Place> places_;
  std::vector<EarlyReads> early_reads_;
  int64_t polls_since_signal_ = 0;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_MACHINE_H_
