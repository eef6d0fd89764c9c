// Programs that span hosts start in the order of their calls, from whichever threads, and each only
// once all of its hosts are ready to start the same one. XLA's collectives check neither: they
// would hang, or add up the wrong numbers.

#ifndef XLA_PLUGIN_RUNTIME_LAUNCH_SEQUENCER_H_
#define XLA_PLUGIN_RUNTIME_LAUNCH_SEQUENCER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/hosts.h"

namespace pocketpod {

// One launch's place in that order.
class SequencedLaunch {
 public:
  struct Spec {
    std::vector<int> peers;
    LaunchSignature signature;
    // Whether the program has callbacks. It then ends within CompiledProgram::Run, and may fail on
    // some of its hosts alone.
    bool has_callbacks = false;
    // `placed` is set when the engine has the launch, and `ready` when its program has ended.
    std::shared_ptr<Event> placed = nullptr;
    std::shared_ptr<Event> ready = nullptr;
  };

  // What outlives the launch, for as long as its program has not ended.
  struct State {
    Spec spec;
    std::atomic<bool> has_started = false;
  };

  SequencedLaunch(std::shared_ptr<Hosts> hosts, std::shared_ptr<State> state,
                  std::shared_ptr<Event> previous)
      : hosts_(std::move(hosts)), state_(std::move(state)), previous_(std::move(previous)) {}

  // Returns the next event that the launch must wait for once its `inputs` have settled, or null.
  std::shared_ptr<Event> NextDependency(const Status& inputs);

  bool in_rendezvous() const { return rendezvous_ != nullptr; }
  // Requires that there is no dependency left.
  const Status& rendezvous_status() const { return rendezvous_->status(); }

  // Calls `run`, which starts the program, and sees to it that a failure reaches the other hosts.
  void Run(const std::function<void()>& run);

 private:
  std::shared_ptr<Hosts> hosts_;
  std::shared_ptr<State> state_;
  std::shared_ptr<Event> previous_;
  std::shared_ptr<Event> rendezvous_;
};

class LaunchSequencer {
 public:
  // For rehearsing a failure, the process is killed in place of the `fatal_launch`, counted from 1.
  explicit LaunchSequencer(std::shared_ptr<Hosts> hosts, int64_t fatal_launch = 0)
      : hosts_(std::move(hosts)), fatal_launch_(fatal_launch) {}

  Hosts& hosts() const { return *hosts_; }

  // The launch must then be submitted, or fail. `await` waits for an event on the calling thread.
  std::unique_ptr<SequencedLaunch> Enqueue(SequencedLaunch::Spec spec,
                                           const std::function<void(Event&)>& await);

  // Set when the latest turn's program has ended.
  std::shared_ptr<Event> last_ready() const;

  struct Running {
    // The turn's number, counted from 1.
    int64_t launch_number;
    std::vector<int> peers;
    std::string description;
  };
  // Returns the oldest program that has not ended, if it has started.
  std::optional<Running> running() const;

 private:
  const std::shared_ptr<Hosts> hosts_;
  const int64_t fatal_launch_;
  mutable std::mutex mutex_;
  int64_t launch_count_ = 0;
  // These are the latest turns, from the oldest that had not ended when the last was taken.
  std::deque<std::shared_ptr<const SequencedLaunch::State>> recent_;
  std::shared_ptr<Event> last_placed_ = Event::Finished();
  std::shared_ptr<Event> last_ready_ = Event::Finished();
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_LAUNCH_SEQUENCER_H_
