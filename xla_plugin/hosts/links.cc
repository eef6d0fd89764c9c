#include "xla_plugin/hosts/links.h"

#include <poll.h>

#include <chrono>
#include <optional>
#include <utility>

#include "xla_plugin/hosts/messages.h"

namespace pocketpod::hosts {
namespace {

using transfer::Channel;
using transfer::Clock;
using transfer::Patience;
using transfer::Socket;

// All hosts are running by the time that they connect, so only a blocked route takes this long.
constexpr std::chrono::seconds kConnecting(120);

Patience For(transfer::Duration duration, std::string reason) {
  return [deadline = Clock::now() + duration, reason = std::move(reason)] {
    if (Clock::now() > deadline) throw Error(Code::kDeadlineExceeded, reason);
  };
}

}  // namespace

Links::Links(const std::string& ip, const transfer::Key& key)
    : key_(key), listening_(Socket::Listen({.host = ip})), port_(listening_.port()) {}

void Links::Connect(int self, std::span<const transfer::Endpoint> endpoints,
                    const Listener& listener) {
  links_.resize(endpoints.size());
  const Patience patience = For(
      kConnecting, "The hosts have not all connected. Each must reach the others on any TCP port.");
  // Each dials those before it, so none waits for one that is waiting for it.
  for (int host = 0; host < self; ++host) {
    const Status status = Catch([&] {
      Socket socket = Socket::Dial(endpoints[host], patience);
      transfer::Introduce(socket, key_, /*is_stream=*/false, patience);
      socket.Write(transfer::Encode(Joined{self}), patience);
      Add(host, std::move(socket));
    });
    if (status.ok()) continue;
    throw Error(status.code, "Host ", self, " cannot reach host ", host, " at ",
                endpoints[host].host, ", port ", endpoints[host].port, ". ", status.message);
  }
  for (size_t host = self + 1; host < links_.size(); ++host) {
    while (!links_[host].socket) AcceptOne(self, patience);
  }
  listening_.Shutdown();

  for (int host = 0; host < std::ssize(links_); ++host) {
    if (host == self) continue;
    links_[host].thread = transfer::StartThread([host, &channel = *links_[host].channel, listener] {
      Catch([&] {
        while (true) {
          if (const auto frame = channel.Receive()) listener.on_frame(host, *frame);
        }
      });
      listener.on_end(host);
    });
  }
}

void Links::AcceptOne(int self, const Patience& patience) {
  patience();
  listening_.Await(POLLIN, patience);
  std::optional<Socket> socket = listening_.TryAccept();
  if (!socket) return;
  Catch([&] {  // Whoever is not one of ours is dropped.
    const Patience briefly = For(transfer::Limits().handshake, "The handshake took too long.");
    transfer::Admit(*socket, key_, /*local_socket=*/0, briefly);
    const int host = transfer::Decode<Joined>(transfer::ReadFrame(*socket, briefly)).host;
    if (host > self && host < std::ssize(links_)) Add(host, *std::move(socket));
  });
}

void Links::Add(int host, Socket socket) {
  Link& link = links_[host];
  link.socket = std::make_shared<Socket>(std::move(socket));
  link.channel = std::make_unique<Channel>(link.socket, Channel::Side::kClient,
                                           transfer::Limits().frame_bytes);
}

void Links::Send(int host, std::string_view frame) const { links_.at(host).channel->Send(frame); }

void Links::Close() {
  for (Link& link : links_) {
    if (link.socket) link.socket->Shutdown();
    link.thread = {};
  }
}

}  // namespace pocketpod::hosts
