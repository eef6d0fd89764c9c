#include "xla_plugin/hosts/control_connections.h"

#include <poll.h>

#include <chrono>
#include <optional>
#include <utility>

#include "xla_plugin/hosts/messages.h"

namespace pocketpod::hosts {
namespace {

using transfer::CancellationCheck;
using transfer::Channel;
using transfer::Clock;
using transfer::Socket;

// All hosts are running by the time that they connect, so only a blocked route takes this long.
constexpr std::chrono::seconds kConnecting(120);

CancellationCheck CancelAfter(transfer::Duration duration, std::string reason) {
  return [deadline = Clock::now() + duration, reason = std::move(reason)] {
    if (Clock::now() > deadline) throw Error(Code::kDeadlineExceeded, reason);
  };
}

// Each host has a secret of its own, so a connection that is led to another host or port fails.
transfer::Secret SecretOf(int host, const transfer::Key& key) {
  return transfer::Secret::For(StrCat("link ", host), key);
}

}  // namespace

ControlConnections::ControlConnections(const std::string& ip, const transfer::Key& key)
    : key_(key), listening_(Socket::Listen({.host = ip})), port_(listening_.port()) {}

void ControlConnections::Connect(int self, std::span<const transfer::Endpoint> endpoints,
                                 const Listener& listener) {
  connections_.resize(endpoints.size());
  const CancellationCheck check_cancelled = CancelAfter(
      kConnecting, "The hosts have not all connected. Each must reach the others on any TCP port.");
  // Each host dials only lower-numbered hosts, so no two wait for each other.
  for (int host = 0; host < self; ++host) {
    const Status status = Catch([&] {
      const auto key_for = [&](const transfer::Salt& salt) {
        return SecretOf(host, key_).KeyFor(salt);
      };
      transfer::Handshake dialed =
          transfer::ClientHandshake(Socket::Dial(endpoints[host], check_cancelled), key_for,
                                    /*is_stream=*/false, check_cancelled);
      dialed.session.Write(transfer::Encode(Joined{self}), check_cancelled);
      Add(host, std::move(dialed.session));
    });
    if (status.ok()) continue;
    throw Error(status.code, "Host ", self, " cannot reach host ", host, " at ",
                endpoints[host].host, ", port ", endpoints[host].port, ". ", status.message);
  }
  const transfer::ServerKey own(SecretOf(self, key_));
  for (size_t host = self + 1; host < connections_.size(); ++host) {
    while (!connections_[host].channel) AcceptOne(self, own, check_cancelled);
  }
  listening_.Shutdown();

  for (int host = 0; host < std::ssize(connections_); ++host) {
    if (host == self) continue;
    connections_[host].thread =
        transfer::StartThread([host, &channel = *connections_[host].channel, listener] {
          const Status cause = Catch([&] {
            while (true) {
              if (const auto frame = channel.Receive()) listener.on_frame(host, *frame);
            }
          });
          listener.on_end(host, cause);
        });
  }
}

void ControlConnections::AcceptOne(int self, const transfer::ServerKey& own,
                                   const CancellationCheck& check_cancelled) {
  check_cancelled();
  listening_.Await(POLLIN, check_cancelled);
  std::optional<Socket> socket = listening_.TryAccept();
  if (!socket) return;
  Catch([&] {  // A connection that is not from a host of this job is dropped.
    const CancellationCheck check_deadline =
        CancelAfter(transfer::Limits().handshake, "The handshake took too long.");
    const auto accepted = std::make_shared<Socket>(*std::move(socket));
    transfer::Session session =
        transfer::ServerHandshake(accepted, own, /*local_socket=*/0, check_deadline).session;
    int host = 0;
    const Status joined =
        Catch([&] { host = transfer::Decode<Joined>(session.Read(check_deadline)).host; });
    if (!joined.ok()) return session.TrySendFailure(joined);
    if (host > self && host < std::ssize(connections_)) Add(host, std::move(session));
  });
}

void ControlConnections::Add(int host, transfer::Session session) {
  connections_[host].channel = std::make_unique<Channel>(std::move(session), Channel::Side::kClient,
                                                         transfer::Limits().frame_bytes);
}

void ControlConnections::Send(int host, std::string_view frame) const {
  connections_.at(host).channel->Send(frame);
}

void ControlConnections::Close() {
  for (Connection& connection : connections_) {
    if (connection.channel) connection.channel->socket().Shutdown();
    connection.thread = {};
  }
}

}  // namespace pocketpod::hosts
