#include "xla_plugin/transfer/server.h"

#include <poll.h>

#include <utility>

#include "xla_plugin/transfer/channel.h"
#include "xla_plugin/transfer/stream_writer.h"

namespace pocketpod::transfer {
namespace {

Error Revoked() {
  return Error(Code::kAborted, "The offer expired or was cancelled while it was being pulled.");
}

}  // namespace

Server::Server(Options options)
    : options_(std::move(options)),
      key_(options_.secret),
      offers_(std::make_shared<OfferTable>(options_.limits)) {
  listeners_.push_back(Socket::Listen(options_.endpoint));
  port_ = listeners_[0].port();
  if (options_.local) {
    Catch([this] {  // If the system forbids Unix sockets, peers use TCP.
      const uint64_t name = RandomNumber();
      listeners_.push_back(Socket::Listen({.host = "", .local_socket = name}));
      local_socket_ = name;
    });
  }
  thread_ = StartThread([this] { Listen(); });
}

void Server::Close() {
  std::call_once(close_once_, [this] {
    offers_->Close();
    is_closed_ = true;
    offers_->wakeup().Signal();
    thread_.join();
    // A forked child may share the listeners, and would keep them open.
    for (const Socket& listener : listeners_) listener.Shutdown();
    listeners_.clear();
  });
}

void Server::Listen() {
  std::list<Connection> connections;
  std::vector<pollfd> watched = {{offers_->wakeup().fd(), POLLIN, 0}};
  for (const Socket& listener : listeners_) watched.push_back({listener.fd(), POLLIN, 0});
  while (!is_closed_) {
    poll(watched.data(), watched.size(), MillisecondsUntil(offers_->Expire()));
    offers_->wakeup().Clear();
    connections.remove_if([](const Connection& each) { return each.has_ended.load(); });
    for (const Socket& listener : listeners_) {
      // Without a descriptor or a thread to spare, a connection has to wait for one.
      if (!Catch([&] { Accept(listener, connections); }).ok()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
    }
  }
  for (const Connection& connection : connections) connection.socket->Shutdown();
}

void Server::Accept(const Socket& listener, std::list<Connection>& connections) {
  std::optional<Socket> socket = listener.TryAccept();
  if (!socket) return;
  if (connections.size() >= options_.limits.connections) {
    return RejectConnection(
        *socket, {Code::kResourceExhausted, StrCat("The server has reached its limit of ",
                                                   options_.limits.connections, " connections.")});
  }
  std::list<Connection> added(1);
  Connection& connection = added.front();
  connection.socket = std::make_shared<Socket>(*std::move(socket));
  connection.thread = StartThread([this, &connection] {
    Catch([&] { ServeConnection(connection.socket); });
    connection.socket->Shutdown();
    connection.has_ended = true;
    offers_->wakeup().Signal();
  });
  connections.splice(connections.end(), added);
}

void Server::ServeConnection(const std::shared_ptr<const Socket>& socket) {
  const CancellationCheck check_deadline = [deadline = Clock::now() + options_.limits.handshake] {
    if (Clock::now() > deadline)
      throw Error(Code::kDeadlineExceeded, "The handshake took too long.");
  };
  Handshake admitted = ServerHandshake(socket, key_, local_socket_, check_deadline);
  admitted.is_stream ? ServeStream(admitted.session) : ServeControl(std::move(admitted.session));
}

void Server::ServeControl(Session session) {
  Channel channel(std::move(session), Channel::Side::kServer, options_.limits.frame_bytes);
  const Status end = Catch([&] {
    while (true) {
      if (const std::optional<Frame> frame = channel.Receive()) offers_->Handle(channel, *frame);
    }
  });
  offers_->Forget(channel);
  if (end.code != Code::kUnavailable) channel.Send(Encode(Failure::Of(0, end)));
}

void Server::ServeStream(Session& session) {
  StreamWriter writer(*session.socket);
  while (true) {
    Fetch fetch;
    std::shared_ptr<const Claim> claim;
    const Status asked = Catch([&] {
      fetch = Decode<Fetch>(session.Read(nullptr));
      claim = offers_->Find(fetch.ticket);
      if (!claim) throw Revoked();
    });
    if (!asked.ok()) return session.TrySendFailure(asked);
    const CancellationCheck while_claimed = [&] {
      if (claim->is_revoked) throw Revoked();
    };
    session.Write(Encode(Data{}), while_claimed);
    writer.Write(claim->selection, fetch.offset, fetch.length, while_claimed);
  }
}

}  // namespace pocketpod::transfer
