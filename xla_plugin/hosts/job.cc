#include "xla_plugin/hosts/job.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "xla_plugin/hosts/messages.h"

namespace pocketpod::hosts {
namespace {

using transfer::Clock;
using transfer::Decode;
using transfer::Encode;

// Once two hosts disagree, the others get this long to arrive and be named in the error too.
constexpr std::chrono::seconds kStragglerTimeout(1);

Status HostExitedError(int gone, int waiting, std::string_view what) {
  return {Code::kAborted,
          StrCat("Host ", gone, " has exited, and host ", waiting, " is waiting for it in ", what,
                 ". Every host must make the same calls, up to the last.")};
}

}  // namespace

Job::Job(int self, int count, const std::string& ip, const transfer::Key& key)
    : self_(self),
      members_(count),
      rendezvous_table_(self, count),
      transfer_manager_(self, count, ip, key),
      connections_(ip, key),
      address_{ip, connections_.port(), transfer_manager_.port()} {}

void Job::Connect(std::span<const Address> addresses) {
  const auto endpoints = [&](uint16_t Address::* port) {
    std::vector<transfer::Endpoint> all;
    for (const Address& address : addresses) all.push_back({address.ip, address.*port});
    return all;
  };
  transfer_manager_.SetEndpoints(endpoints(&Address::transfer_port));
  connections_.Connect(
      self_, endpoints(&Address::control_port),
      {.on_frame = [this](int host, const auto& frame) { Handle(host, frame); },
       .on_end = [this](int host, const Status& cause) { HandleEnd(host, cause); }});
}

std::shared_ptr<Event> Job::Rendezvous(std::span<const int> peers, LaunchSignature signature) {
  Lock lock(mutex_);
  if (Status refusal = Refusal(); !refusal.ok()) return Event::Finished(std::move(refusal));
  const std::string frame =
      Encode(Arrived{signature.fingerprint, signature.description,
                     static_cast<uint8_t>(signature.status.code), signature.status.message});
  for (const int peer : peers) connections_.Send(peer, frame);
  rendezvous_table_.Open(peers, std::move(signature));
  auto rendezvous = rendezvous_ = std::make_shared<Event>();
  rendezvous_since_ = Clock::now();
  Advance(std::move(lock));
  return rendezvous;
}

void Job::Advance(Lock lock) {
  changed_.notify_all();
  if (!rendezvous_ || abort_pending_) return;
  const std::vector<int> missing = rendezvous_table_.Missing();
  const auto gone = std::ranges::find_if(
      missing, [this](int host) { return members_[host].transfer_count.has_value(); });
  // A worker aborts the job, since that sets other events, which Rendezvous promises not to do.
  abort_pending_ = rendezvous_table_.Disagrees() || gone != missing.end();
  if (rendezvous_table_.Disagrees()) {
    workers_.Post([this] { ReportDisagreement(); });
  } else if (gone != missing.end()) {
    workers_.Post([this, cause = HostExitedError(
                             *gone, self_, rendezvous_table_.own().description)] { Abort(cause); });
  } else if (missing.empty()) {
    Status status = rendezvous_table_.Close();
    const std::shared_ptr<Event> rendezvous = std::move(rendezvous_);
    lock.unlock();
    rendezvous->Set(std::move(status));
  }
}

void Job::ReportDisagreement() {
  Lock lock(mutex_);
  changed_.wait_for(lock, kStragglerTimeout,
                    [this] { return !failure_.ok() || rendezvous_table_.Missing().empty(); });
  const Status cause = rendezvous_table_.Disagreement();
  lock.unlock();
  Abort(cause);
}

void Job::Send(const CrossHostTransfer& spec, std::span<const ShardRef> shards) {
  Lock lock(mutex_);
  ThrowIfError(Refusal());
  lock.unlock();
  transfer_manager_.Send(spec, shards);
}

std::vector<ShardRef> Job::Receive(const CrossHostTransfer& spec) {
  Lock lock(mutex_);
  ThrowIfError(Refusal());
  lock.unlock();
  std::vector<ShardRef> shards = transfer_manager_.Receive(spec);
  lock.lock();
  const bool may_not_arrive = members_[spec.host].transfer_count.has_value() || !failure_.ok();
  lock.unlock();
  if (may_not_arrive) CheckExpected();
  return shards;
}

void Job::CheckExpected() {
  for (const CrossHostTransferManager::Expected& expected : transfer_manager_.expected()) {
    Lock lock(mutex_);
    const std::optional<uint64_t> sent = members_[expected.host].transfer_count;
    const Status failure = failure_;
    lock.unlock();
    if (!failure.ok()) {
      expected.arrived->Set(failure);
    } else if (sent && expected.number >= *sent) {
      return Abort(HostExitedError(expected.host, self_, "a device_put"));
    }
  }
}

void Job::Abort(const Status& cause) {
  Lock lock(mutex_);
  if (!failure_.ok()) return;
  failure_ = cause;
  Broadcast(Encode(Broken{static_cast<uint8_t>(cause.code), cause.message}));
  const std::shared_ptr<Event> rendezvous = std::move(rendezvous_);
  changed_.notify_all();
  lock.unlock();
  if (rendezvous) rendezvous->Set(cause);
  CheckExpected();
}

Status Job::failure() const {
  const Lock lock(mutex_);
  return failure_;
}

void Job::Handle(int host, const transfer::Frame& frame) {
  if (frame.type == Type::kBroken) {
    const auto broken = Decode<Broken>(frame);
    return Abort({static_cast<Code>(broken.code), broken.cause});
  }
  Lock lock(mutex_);
  if (frame.type == Type::kArrived) {
    auto [fingerprint, description, code, error] = Decode<Arrived>(frame);
    rendezvous_table_.RecordArrival(host, {std::move(fingerprint),
                                           std::move(description),
                                           {static_cast<Code>(code), std::move(error)}});
  } else if (frame.type == Type::kLeaving) {
    members_[host].transfer_count = Decode<Leaving>(frame).transfer_count;
  } else {
    Decode<Left>(frame);
    members_[host].has_left = true;
  }
  Advance(std::move(lock));
  if (frame.type == Type::kLeaving) CheckExpected();
}

void Job::HandleEnd(int host, const Status& cause) {
  Lock lock(mutex_);
  if (is_closed_ || (members_[host].has_left && members_[self_].has_left)) return;
  lock.unlock();
  if (cause.code == Code::kUnauthenticated) {
    return Abort(
        {cause.code, StrCat("Host ", self_, " has lost host ", host, ". ", cause.message)});
  }
  Abort({Code::kUnavailable, StrCat("Host ", host, " has crashed or was killed, or host ", self_,
                                    " has lost its connection to it.")});
}

std::optional<Job::Wait> Job::CurrentWait() const {
  const std::vector<CrossHostTransferManager::Expected> expected = transfer_manager_.expected();
  const Lock lock(mutex_);
  if (rendezvous_)
    return Wait{rendezvous_table_.Missing(), rendezvous_table_.own().description,
                rendezvous_since_};
  if (!expected.empty()) {
    const auto oldest =
        std::ranges::min_element(expected, {}, &CrossHostTransferManager::Expected::since);
    return Wait{{oldest->host}, "a device_put", oldest->since};
  }
  if (!members_[self_].has_left || RemainingHosts().empty()) return std::nullopt;
  return Wait{RemainingHosts(), "its exit", leaving_since_};
}

bool Job::Leave(transfer::Duration timeout) {
  Lock lock(mutex_);
  Member& own = members_[self_];
  if (!own.transfer_count) {
    own.transfer_count = 0;
    leaving_since_ = Clock::now();
    for (int host = 0; host < count(); ++host) {
      if (host != self_) connections_.Send(host, Encode(Leaving{transfer_manager_.sent_to(host)}));
    }
  }
  if (const auto expected = transfer_manager_.expected(); !expected.empty()) {
    lock.unlock();
    expected.front().arrived->WaitFor(timeout);
    return false;
  }
  if (!std::exchange(own.has_left, true)) Broadcast(Encode(Left{}));
  return changed_.wait_for(lock, timeout,
                           [this] { return !failure_.ok() || RemainingHosts().empty(); });
}

void Job::Close() {
  Lock lock(mutex_);
  is_closed_ = true;
  lock.unlock();
  connections_.Close();
  transfer_manager_.Close();
}

Status Job::Refusal() const {
  if (!failure_.ok() || !members_[self_].transfer_count) return failure_;
  return {Code::kFailedPrecondition,
          "This host has left its job, by exiting or by jax.distributed.shutdown(). It can run "
          "nothing more with the others."};
}

void Job::Broadcast(const std::string& frame) const {
  for (int host = 0; host < count(); ++host) {
    if (host != self_) connections_.Send(host, frame);
  }
}

std::vector<int> Job::RemainingHosts() const {
  std::vector<int> remaining;
  for (int host = 0; host < count(); ++host) {
    if (!members_[host].has_left) remaining.push_back(host);
  }
  return remaining;
}

}  // namespace pocketpod::hosts
