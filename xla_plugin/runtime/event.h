#ifndef XLA_PLUGIN_RUNTIME_EVENT_H_
#define XLA_PLUGIN_RUNTIME_EVENT_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "xla_plugin/base/status.h"

namespace pocketpod {

// The outcome of some work, which is set once.
class Event {
 public:
  using Callback = std::function<void(const Status&)>;

  static std::shared_ptr<Event> Finished();
  static std::shared_ptr<Event> Finished(Status status);

  // Sets the status and runs the callbacks on this thread. Only the first call has an effect.
  void Set(Status status = {});

  bool is_set() const { return is_set_.load(std::memory_order_acquire); }

  // Requires is_set().
  const Status& status() const { return status_; }

  // Runs `callback` at once if the event is set.
  void OnSet(Callback callback);

  // Blocks until the event is set. A thread that JAX called us on must use Runtime::Await instead.
  const Status& Wait();
  void WaitFor(std::chrono::nanoseconds timeout);

 private:
  std::mutex mutex_;
  std::condition_variable set_;
  std::atomic<bool> is_set_ = false;
  Status status_;
  std::vector<Callback> callbacks_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_EVENT_H_
