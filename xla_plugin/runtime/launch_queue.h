#ifndef XLA_PLUGIN_RUNTIME_LAUNCH_QUEUE_H_
#define XLA_PLUGIN_RUNTIME_LAUNCH_QUEUE_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/launch.h"
#include "xla_plugin/runtime/thread_pool.h"

namespace pocketpod {

// Starts launches in order without making their callers wait.
//
// A launch starts on the calling thread if nothing is ahead of it and its inputs allow, and on a
// worker otherwise. Each calling thread has a lane of its own, because a host callback that calls
// JAX would otherwise queue behind the very launch that is waiting for it.
class LaunchQueue {
 public:
  // XLA:CPU deadlocks with about 40 multi-device launches in flight.
  static constexpr int kMaxInFlight = 16;
  // The cap rises to this while host callbacks may have launches of their own to run.
  static constexpr int kMaxInFlightForCallbacks = 24;
  // Waiting launches hold their inputs, so a caller that runs this far ahead is slowed down.
  static constexpr size_t kMaxWaiting = 32;

  explicit LaunchQueue(Engine& engine) : engine_(engine) {}
  ~LaunchQueue();

  // Starts or queues `launch`. Throws if it starts at once and the engine refuses it.
  void Submit(std::unique_ptr<Launch> launch);

  // Refuses new launches, except while a callback may need them. Waiting launches still run, unless
  // `cancel` is set or none of them can start.
  void Close(bool cancel);

  // Makes callers run their own launches from now on. A forked child has no worker threads.
  void ForgetWorkers() { has_workers_ = false; }

  // Returns the completion event of this thread's latest launch that may have callbacks.
  static std::shared_ptr<Event> LatestWithCallbacks();

  // Waits for all launches to end, and returns whether they did within `timeout`.
  bool AwaitIdle(std::chrono::milliseconds timeout);

 private:
  struct InFlightLaunch {
    std::unique_ptr<Completion> completion;
    std::shared_ptr<Event> ready;
    bool may_block;
  };
  // The launches of one calling thread, which start in order.
  struct Lane {
    std::thread::id owner;
    std::list<std::unique_ptr<Launch>> waiting;
    std::list<InFlightLaunch> in_flight_launches;
    bool starting = false;             // A thread is starting this lane's launches.
    bool parked = false;               // The first of `waiting` is blocked on an input.
    bool awaiting_completion = false;  // A thread is waiting for `in_flight_launches`.
  };
  using Lock = std::unique_lock<std::mutex>;

  // These five require the lock. Start releases it while it calls the engine.
  std::shared_ptr<Lane> LaneOfThisThread();
  bool HasRoom(const Lane& lane, const Launch& launch) const;
  Status Start(Lock& lock, Lane& lane, std::unique_ptr<Launch> launch);
  void Retire(const InFlightLaunch& in_flight);
  void Schedule();

  // These two run on the workers.
  void StartWaiting(const std::shared_ptr<Lane>& lane);
  void AwaitCompletions(Lane& lane);

  void ApplyBackpressure(const Lane& lane);

  Engine& engine_;
  // The callbacks of parked lanes share the mutex, since their events may outlive the queue.
  std::shared_ptr<std::mutex> mutex_ = std::make_shared<std::mutex>();
  std::condition_variable changed_;
  std::list<std::shared_ptr<Lane>> lanes_;
  int in_flight_ = 0;
  int in_flight_that_may_block_ = 0;
  bool closed_ = false;
  std::atomic<bool> has_workers_ = true;
  ThreadPool workers_;  // Declared last, so that the threads are joined first.
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_LAUNCH_QUEUE_H_
