#include "xla_plugin/hosts/links.h"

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

CancellationCheck For(transfer::Duration duration, std::string reason) {
  return [deadline = Clock::now() + duration, reason = std::move(reason)] {
    if (Clock::now() > deadline) throw Error(Code::kDeadlineExceeded, reason);
  };
}

// Each host has a secret of its own, so a connection that is led to another host or port fails.
transfer::Secret SecretOf(int host, const transfer::Key& key) {
  return transfer::Secret::For(StrCat("link ", host), key);
}

}  // namespace

Links::Links(const std::string& ip, const transfer::Key& key)
    : key_(key), listening_(Socket::Listen({.host = ip})), port_(listening_.port()) {}

void Links::Connect(int self, std::span<const transfer::Endpoint> endpoints,
                    const Listener& listener) {
  links_.resize(endpoints.size());
  const CancellationCheck patience = For(
      kConnecting, "The hosts have not all connected. Each must reach the others on any TCP port.");
  // Each dials those before it, so none waits for one that is waiting for it.
  for (int host = 0; host < self; ++host) {
    const Status status = Catch([&] {
      const auto key_for = [&](const transfer::Salt& salt) {
        return SecretOf(host, key_).KeyFor(salt);
      };
      transfer::Handshake dialed = transfer::Introduce(Socket::Dial(endpoints[host], patience),
                                                       key_for, /*is_stream=*/false, patience);
      dialed.session.Write(transfer::Encode(Joined{self}), patience);
      Add(host, std::move(dialed.session));
    });
    if (status.ok()) continue;
    throw Error(status.code, "Host ", self, " cannot reach host ", host, " at ",
                endpoints[host].host, ", port ", endpoints[host].port, ". ", status.message);
  }
  const transfer::ServerKey own(SecretOf(self, key_));
  for (size_t host = self + 1; host < links_.size(); ++host) {
    while (!links_[host].channel) AcceptOne(self, own, patience);
  }
  listening_.Shutdown();

  for (int host = 0; host < std::ssize(links_); ++host) {
    if (host == self) continue;
    links_[host].thread = transfer::StartThread([host, &channel = *links_[host].channel, listener] {
      const Status cause = Catch([&] {
        while (true) {
          if (const auto frame = channel.Receive()) listener.on_frame(host, *frame);
        }
      });
      listener.on_end(host, cause);
    });
  }
}

void Links::AcceptOne(int self, const transfer::ServerKey& own, const CancellationCheck& patience) {
  patience();
  listening_.Await(POLLIN, patience);
  std::optional<Socket> socket = listening_.TryAccept();
  if (!socket) return;
  Catch([&] {  // Whoever is not one of ours is dropped.
    const CancellationCheck briefly =
        For(transfer::Limits().handshake, "The handshake took too long.");
    const auto accepted = std::make_shared<Socket>(*std::move(socket));
    transfer::Session session = transfer::Admit(accepted, own, /*local_socket=*/0, briefly).session;
    int host = 0;
    const Status joined =
        Catch([&] { host = transfer::Decode<Joined>(session.Read(briefly)).host; });
    if (!joined.ok()) return session.SayWhy(joined);
    if (host > self && host < std::ssize(links_)) Add(host, std::move(session));
  });
}

void Links::Add(int host, transfer::Session session) {
  links_[host].channel = std::make_unique<Channel>(std::move(session), Channel::Side::kClient,
                                                   transfer::Limits().frame_bytes);
}

void Links::Send(int host, std::string_view frame) const { links_.at(host).channel->Send(frame); }

void Links::Close() {
  for (Link& link : links_) {
    if (link.channel) link.channel->socket().Shutdown();
    link.thread = {};
  }
}

}  // namespace pocketpod::hosts
