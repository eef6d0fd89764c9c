// The line between the plugin and the other processes that share its pod. Here a *host* is one such
// process, whether it stands for one of the real pod's hosts or for several.

#ifndef XLA_PLUGIN_RUNTIME_HOSTS_H_
#define XLA_PLUGIN_RUNTIME_HOSTS_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/shape.h"
#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// What a host is about to do together with others.
struct LaunchSignature {
  // Equal on all of them, or they have parted ways.
  std::string fingerprint;
  // For messages: the program's name and its source lines.
  std::string description;
  // An error if this host cannot play its part.
  Status status = {};
};

// The arrays that one device gives to a device of another host at one time.
struct CrossHostTransfer {
  int host;  // The one at the other end.
  int from_device_id;
  int to_device_id;
  std::vector<Shape> shapes;
};

// No method waits, and all are thread-safe.
class Hosts {
 public:
  virtual ~Hosts() = default;

  virtual int self() const = 0;
  virtual int count() const = 0;

  // Gives an event that is set once each of `peers` has come to its next meeting with this host. It
  // has an error unless all intend the same and can do it. A host is in one meeting at a time.
  // This sets no other event, so the caller may hold locks that their callbacks take.
  virtual std::shared_ptr<Event> Rendezvous(std::span<const int> peers,
                                            LaunchSignature signature) = 0;

  // Shipments between two hosts pair up in the order of these calls. Neither waits for a program
  // or holds one up, except by being its input.
  virtual void Send(const CrossHostTransfer& spec, std::span<const ShardRef> shards) = 0;
  virtual std::vector<ShardRef> Receive(const CrossHostTransfer& spec) = 0;

  // Ends the job, on all hosts. Meetings and shipments fail from then on, with the first `cause`.
  virtual void Abort(const Status& cause) = 0;
  virtual Status failure() const = 0;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_HOSTS_H_
