#ifndef XLA_PLUGIN_RUNTIME_THREAD_POOL_H_
#define XLA_PLUGIN_RUNTIME_THREAD_POOL_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace pocketpod {

// Starts every task at once, on a new thread if none is idle, so tasks may wait for each other.
class ThreadPool {
 public:
  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Waits for all tasks to end.
  ~ThreadPool();

  void Post(std::function<void()> task);

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  size_t idle_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;  // Declared last, so that the threads are joined first.
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_THREAD_POOL_H_
