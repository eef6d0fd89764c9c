#include "xla_plugin/hosts/cross_host_transfer_manager.h"

#include <chrono>

#include "xla_plugin/hosts/provide_shard.h"

namespace pocketpod::hosts {
namespace {

// JAX's own transfer keys are of no use, since each process counts all transfers that it has seen.
// Those counts drift apart once a host sits out a device_put that does not concern it.
uint64_t Uuid(int receiver, uint64_t number) {
  return (static_cast<uint64_t>(receiver) << 48) | number;
}

transfer::Manifest ToManifest(const CrossHostTransfer& spec) {
  transfer::Manifest manifest;
  manifest.containers = StrCat(spec.shapes.size(), " arrays from device ", spec.from_device_id,
                               " to device ", spec.to_device_id);
  for (size_t i = 0; i < spec.shapes.size(); ++i) {
    const Shape& shape = spec.shapes[i];
    if (i == 0 || !shape.Matches(spec.shapes[i - 1])) {
      const std::vector<int64_t> dims(shape.dims().begin(), shape.dims().end());
      manifest.specs.push_back(
          {std::string(shape.type().name()), shape.type().bytes(), dims, dims, {0}});
    }
    manifest.names += std::to_string(i) + '\0';
    manifest.leaves.push_back(manifest.specs.size() - 1);
  }
  transfer::Validate(manifest);
  return manifest;
}

// A pull waits for a slow sender indefinitely. The Job reports the wait, and detects a dead host.
transfer::Limits NoTimeouts() {
  constexpr std::chrono::years kForever(10);
  return {.warning = kForever, .idle_timeout = kForever};
}

transfer::Secret SecretOf(int sender, const transfer::Key& key) {
  return transfer::Secret::For(StrCat("transfer ", sender), key);
}

}  // namespace

CrossHostTransferManager::CrossHostTransferManager(int self, int hosts, const std::string& ip,
                                                   const transfer::Key& key)
    : self_(self),
      key_(key),
      partners_(hosts),
      server_({.endpoint = {.host = ip}, .secret = SecretOf(self, key)}) {}

void CrossHostTransferManager::SetEndpoints(std::vector<transfer::Endpoint> endpoints) {
  const std::scoped_lock lock(mutex_);
  for (size_t host = 0; host < partners_.size(); ++host) {
    partners_[host].endpoint = std::move(endpoints.at(host));
  }
}

void CrossHostTransferManager::Send(const CrossHostTransfer& spec,
                                    std::span<const ShardRef> shards) {
  const auto offer = std::make_shared<transfer::Offer>(ToManifest(spec));
  {
    const std::scoped_lock lock(mutex_);
    uint64_t& sent = partners_.at(spec.host).sent;
    server_.offers().Add(Uuid(spec.host, sent), offer, transfer::kNever);
    ++sent;
  }
  for (size_t i = 0; i < shards.size(); ++i) ProvideWhenReady(offer, i, 0, shards[i]);
}

std::vector<ShardRef> CrossHostTransferManager::Receive(const CrossHostTransfer& spec) {
  const int host = spec.host;
  const auto arrived = std::make_shared<Event>();
  transfer::Pull pull;
  pull.wanted = ToManifest(spec);
  std::vector<ShardRef> shards;
  shards.reserve(spec.shapes.size());
  for (const Shape& shape : spec.shapes) {
    const Block block = allocator_->Allocate(shape.bytes());
    pull.destination.Add({block.get(), static_cast<size_t>(shape.bytes())}, block);
    shards.push_back({Storage::InBlock(block, shape, arrived)});
  }

  std::unique_lock lock(mutex_);
  Partner& partner = partners_.at(host);
  if (!partner.peer) {
    partner.peer = std::make_shared<transfer::Peer>(transfer::Peer::Options{
        .name = StrCat("host ", host),
        .endpoints = {partner.endpoint},
        .secret = SecretOf(host, key_),
        .limits = NoTimeouts(),
    });
  }
  const std::shared_ptr<transfer::Peer> peer = partner.peer;
  const uint64_t number = partner.received++;
  expected_[{host, number}] = {host, number, transfer::Clock::now(), arrived};
  lock.unlock();

  arrived->OnSet([this, host, number](const Status& /*status*/) {
    const std::scoped_lock lock(mutex_);
    expected_.erase({host, number});
  });
  const auto done = [arrived, host, self = self_](Status status) {
    if (!status.ok()) {
      status.message =
          StrCat("A device_put from host ", host, " to host ", self, " failed. Both must make the ",
                 "same calls, in the same order. ", status.message);
    }
    arrived->Set(std::move(status));
  };
  pull.uuid = Uuid(self_, number);
  pull.done = done;
  const Status started = Catch([&] { peer->Start(std::move(pull)); });
  if (!started.ok()) done(started);
  return shards;
}

uint64_t CrossHostTransferManager::sent_to(int host) const {
  const std::scoped_lock lock(mutex_);
  return partners_[host].sent;
}

std::vector<CrossHostTransferManager::Expected> CrossHostTransferManager::expected() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Expected> all;
  all.reserve(expected_.size());
  for (const auto& [_, each] : expected_) all.push_back(each);
  return all;
}

void CrossHostTransferManager::Close() {
  for (const Partner& partner : partners_) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<transfer::Peer> peer = partner.peer;
    lock.unlock();
    if (peer) peer->Close();
  }
  server_.Close();
}

}  // namespace pocketpod::hosts
