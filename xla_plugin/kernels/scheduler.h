#ifndef XLA_PLUGIN_KERNELS_SCHEDULER_H_
#define XLA_PLUGIN_KERNELS_SCHEDULER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "xla_plugin/kernels/place.h"
#include "xla_plugin/kernels/semaphore.h"

namespace pocketpod::kernels {

// A core's program is cut into basic blocks, whose labels count from 1.
inline constexpr int64_t kEnd = 0;

// Lets the cores of a mesh take turns on one thread, in a fixed order.
class Scheduler {
 public:
  struct Wait {
    Semaphore* semaphore;
    int64_t amount;
    std::string name;
    Place place;
  };

  // The first core has the first turn, and every core starts at the label 1.
  explicit Scheduler(const Mesh& mesh);

  int64_t current() const { return current_; }

  // Gives the current core no further turn until the semaphore has reached the amount.
  void Block(Wait wait);

  // Lets the cores go on whose waits the semaphore now satisfies.
  void Notify(const Semaphore& semaphore);

  // Ends a turn. The core will resume at `label`. Returns the label at which the next core resumes,
  // or kEnd if all have ended. Faults if all that are left are blocked.
  int64_t Yield(int64_t label);

  // Faults with a list of the blocked cores.
  [[noreturn]] void ReportDeadlock() const;

 private:
  const Mesh& mesh_;
  int64_t current_ = 0;
  std::vector<int64_t> labels_;
  std::deque<int64_t> ready_;
  std::map<int64_t, Wait> waits_;
  std::multimap<const Semaphore*, int64_t> waiters_;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_SCHEDULER_H_
