#ifndef XLA_PLUGIN_TRANSFER_STREAM_POOL_H_
#define XLA_PLUGIN_TRANSFER_STREAM_POOL_H_

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "xla_plugin/transfer/destination.h"
#include "xla_plugin/transfer/session.h"
#include "xla_plugin/transfer/socket.h"
#include "xla_plugin/transfer/wire.h"

namespace pocketpod::transfer {

// Fetches ranges of bytes over several connections to one server, each on a thread of its own.
class StreamPool {
 public:
  struct Job {
    Fetch range;
    std::shared_ptr<const Destination> destination;
    // Throws once the bytes are no longer wanted, and must do so promptly when the pool is closing.
    CancellationCheck check_cancelled;
    std::function<void()> progress;
    std::function<void(const Status&)> done;
  };
  using Dial = std::function<Session(const CancellationCheck&)>;

  // Connections and threads are made only as they are needed.
  StreamPool(Dial dial, size_t max_streams) : dial_(std::move(dial)), max_streams_(max_streams) {}
  StreamPool(const StreamPool&) = delete;
  StreamPool& operator=(const StreamPool&) = delete;
  ~StreamPool();

  void Post(Job job);

 private:
  void Work();
  void Run(const Job& job, std::optional<Session>& stream) const;

  const Dial dial_;
  const size_t max_streams_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Job> jobs_;
  size_t idle_ = 0;
  bool is_ending_ = false;
  std::vector<std::jthread> threads_;  // Declared last, so that the threads are joined first.
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_STREAM_POOL_H_
