#ifndef XLA_PLUGIN_TRANSFER_OPEN_PULLS_H_
#define XLA_PLUGIN_TRANSFER_OPEN_PULLS_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/transfer/destination.h"
#include "xla_plugin/transfer/limits.h"
#include "xla_plugin/transfer/manifest.h"

namespace pocketpod::transfer {

// A request for the arrays that a server offers under `uuid`.
struct Pull {
  uint64_t uuid = 0;
  Manifest wanted;
  Destination destination;
  std::optional<Duration> timeout;
  // Called once, on any thread. Unless the status is ok, the destination's contents are undefined.
  std::function<void(const Status&)> done;
};

// A pull that is under way. Its stages only ever advance.
struct OpenPull {
  enum class Stage : uint8_t { kAsked, kFound, kFetching, kEnded };

  OpenPull(uint64_t id, Pull pull) : id(id), pull(std::move(pull)) {}

  // Moves on to stage `next`. Returns false if the pull is already at or past it.
  bool Advance(Stage next);

  const uint64_t id;
  const Pull pull;
  const Deadline start = Clock::now();
  std::atomic<Deadline> last_progress = start;
  std::atomic<Stage> stage = Stage::kAsked;
  std::atomic<int64_t> missing_bytes = pull.destination.bytes();
  bool has_warned = false;
};

// The pulls from one server, and their deadlines. All methods are thread-safe.
class OpenPulls {
 public:
  using Warn = std::function<void(const std::string&)>;

  // `server` is the server's name in messages.
  OpenPulls(std::string server, const Limits& limits, Warn warn)
      : server_(std::move(server)), limits_(limits), warn_(std::move(warn)) {}

  // Adds a pull, and returns whether that has made `next_check` earlier.
  bool Add(std::shared_ptr<OpenPull> open);
  std::shared_ptr<OpenPull> Find(uint64_t id) const;
  std::vector<std::shared_ptr<OpenPull>> All() const;
  bool empty() const;

  // Ends a pull and calls its `done`. Returns false if it had already ended.
  bool End(OpenPull& open, const Status& status);

  // Warns of pulls that have long had no offer, and returns those that must fail, with the reason.
  // It is cheap before `next_check`. `is_connected` only affects the reason's wording.
  std::vector<std::pair<std::shared_ptr<OpenPull>, Status>> Overdue(bool is_connected);
  Deadline next_check() const;

 private:
  Deadline DeadlineOf(const OpenPull& open) const;
  Deadline WarningOf(const OpenPull& open) const;
  std::string Name(const OpenPull& open) const;

  const std::string server_;
  const Limits limits_;
  const Warn warn_;
  mutable std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<OpenPull>> pulls_;
  Deadline next_check_ = kNever;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_OPEN_PULLS_H_
