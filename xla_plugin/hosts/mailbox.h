#ifndef XLA_PLUGIN_HOSTS_MAILBOX_H_
#define XLA_PLUGIN_HOSTS_MAILBOX_H_

#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/hosts/messages.h"
#include "xla_plugin/transfer/limits.h"

namespace pocketpod::hosts {

// Holds the messages that the engines of other hosts have sent to this one, until they are taken.
// Messages from one host on one topic stay in order. All methods are thread-safe.
class Mailbox {
 public:
  // The hosts of a launch talk on this topic, so a wait for it ends when the job fails. A wait for
  // any other ends only with the connection.
  static constexpr uint64_t kLaunchTopic = 0;

  struct Message {
    int host;
    std::string bytes;
  };

  explicit Mailbox(int hosts) : senders_(hosts) {}

  void Add(int host, Posted part);
  void NoteDisconnect(int host);
  void NoteFailure(const Status& cause);

  // Returns the oldest message on `topic` from `host`, or from any host if none is given. Returns
  // nothing after `timeout`, and throws if no such message can come any more.
  std::optional<Message> Take(std::optional<int> host, uint64_t topic, transfer::Duration timeout);

 private:
  struct Sender {
    std::map<uint64_t, std::string> unfinished;
    bool is_gone = false;
  };

  // Returns why no message can come, if that is so. Requires the lock.
  Status Refusal(std::optional<int> host, uint64_t topic) const;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Sender> senders_;
  std::map<uint64_t, std::list<Message>> by_topic_;
  Status failure_;
};

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_MAILBOX_H_
