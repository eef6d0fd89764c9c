#ifndef XLA_PLUGIN_TRANSFER_PEER_H_
#define XLA_PLUGIN_TRANSFER_PEER_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "xla_plugin/transfer/channel.h"
#include "xla_plugin/transfer/handshake.h"
#include "xla_plugin/transfer/limits.h"
#include "xla_plugin/transfer/open_pulls.h"
#include "xla_plugin/transfer/socket.h"
#include "xla_plugin/transfer/stream_pool.h"

namespace pocketpod::transfer {

// Pulls from one server. It connects when there is a pull, and again after a failure.
class Peer {
 public:
  struct Options {
    // The server's name in messages.
    std::string name;
    // The endpoints are tried in order, and the first that answers is used.
    std::vector<Endpoint> endpoints;
    Secret secret;
    // Whether to use the faster Unix socket if the server is on this machine.
    bool local = true;
    size_t streams = 2;
    // The most bytes that a stream fetches at a time.
    int64_t chunk_bytes = int64_t{32} << 20;
    OpenPulls::Warn warn = [](const std::string&) {};
    Limits limits = {};
  };

  enum class Link : uint8_t { kNone, kTcp, kLocal };

  explicit Peer(Options options);
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer() { Close(); }

  // Starts a pull without waiting, and returns an id for Abort. It throws only if it refuses the
  // pull, and then never calls `done`.
  uint64_t Start(Pull pull);
  void Abort(uint64_t id);

  Link link() const { return link_; }
  bool is_idle() const { return pulls_.empty(); }

  // Fails the pulls that are under way, and returns when all threads have ended.
  void Close();
  // Closes the connections as soon as no pull is under way.
  void CloseWhenIdle();

 private:
  // Streams go where the control connection went, and use the key that it has proved right.
  struct Route {
    Endpoint endpoint;
    Key key = {};

    Handshake Open(bool is_stream, const CancellationCheck& check_cancelled) const;
  };

  void Run();
  // Connects and handles the server's frames. Throws when the connection fails or ends, and returns
  // if no pull is left before it is established.
  void RunConnection(std::optional<StreamPool>& streams);
  Session Connect(Route& route, const CancellationCheck& while_wanted) const;
  Handshake ConnectByTcp(Route& route, const CancellationCheck& while_wanted) const;

  void Handle(const Frame& frame, Channel& channel, StreamPool& streams);
  void Fetch(const std::shared_ptr<OpenPull>& open, uint64_t ticket, StreamPool& streams);
  // Ends a pull on our side first, and tells the server.
  void Abandon(OpenPull& open, const Status& error);
  // Ends the pulls that are overdue, and throws if we are closed.
  void CheckDeadlines();
  void Send(const std::string& frame);

  const Options options_;
  OpenPulls pulls_;
  std::atomic<uint64_t> last_id_ = 0;
  std::atomic<Link> link_ = Link::kNone;

  std::mutex mutex_;
  std::condition_variable wanted_;
  bool is_closed_ = false;
  bool closes_when_idle_ = false;
  std::shared_ptr<Channel> channel_;
  // The requests that are waiting for a channel, by id.
  std::map<uint64_t, std::string> backlog_;
  std::once_flag close_once_;
  std::jthread thread_;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_PEER_H_
