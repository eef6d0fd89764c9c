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

// Once two hosts disagree, the others get this long to arrive and be named too.
constexpr std::chrono::seconds kForStragglers(1);

Status Deserted(int gone, int waiting, std::string_view what) {
  return {Code::kAborted,
          StrCat("Host ", gone, " has exited, and host ", waiting, " is waiting for it in ", what,
                 ". Every host must make the same calls, up to the last.")};
}

}  // namespace

Job::Job(int self, int count, const std::string& ip, const transfer::Key& key)
    : self_(self),
      members_(count),
      roll_(self, count),
      shipping_(self, count, ip, key),
      links_(ip, key),
      address_{ip, links_.port(), shipping_.port()} {}

void Job::Connect(std::span<const Address> addresses) {
  const auto endpoints = [&](uint16_t Address::* port) {
    std::vector<transfer::Endpoint> all;
    for (const Address& address : addresses) all.push_back({address.ip, address.*port});
    return all;
  };
  shipping_.SetEndpoints(endpoints(&Address::shipping_port));
  links_.Connect(self_, endpoints(&Address::link_port),
                 {.on_frame = [this](int host, const auto& frame) { Handle(host, frame); },
                  .on_end = [this](int host, const Status& cause) { HandleEnd(host, cause); }});
}

std::shared_ptr<Event> Job::Rendezvous(std::span<const int> peers, LaunchSignature intent) {
  Lock lock(mutex_);
  if (Status refusal = Refusal(); !refusal.ok()) return Event::Finished(std::move(refusal));
  const std::string frame =
      Encode(Arrived{intent.fingerprint, intent.description,
                     static_cast<uint8_t>(intent.status.code), intent.status.message});
  for (const int peer : peers) links_.Send(peer, frame);
  roll_.Open(peers, std::move(intent));
  auto meeting = meeting_ = std::make_shared<Event>();
  meeting_since_ = Clock::now();
  Advance(std::move(lock));
  return meeting;
}

void Job::Advance(Lock lock) {
  changed_.notify_all();
  if (!meeting_ || is_doomed_) return;
  const std::vector<int> missing = roll_.Missing();
  const auto gone = std::ranges::find_if(
      missing, [this](int host) { return members_[host].shipments.has_value(); });
  // Breaking the job sets other events, which the caller of Rendezvous cannot have.
  is_doomed_ = roll_.Disagrees() || gone != missing.end();
  if (roll_.Disagrees()) {
    workers_.Post([this] { ReportDisagreement(); });
  } else if (gone != missing.end()) {
    workers_.Post(
        [this, cause = Deserted(*gone, self_, roll_.own().description)] { Break(cause); });
  } else if (missing.empty()) {
    Status status = roll_.Close();
    const std::shared_ptr<Event> meeting = std::move(meeting_);
    lock.unlock();
    meeting->Set(std::move(status));
  }
}

void Job::ReportDisagreement() {
  Lock lock(mutex_);
  changed_.wait_for(lock, kForStragglers,
                    [this] { return !failure_.ok() || roll_.Missing().empty(); });
  const Status cause = roll_.Disagreement();
  lock.unlock();
  Break(cause);
}

void Job::Send(const CrossHostTransfer& shipment, std::span<const ShardRef> windows) {
  Lock lock(mutex_);
  ThrowIfError(Refusal());
  lock.unlock();
  shipping_.Send(shipment, windows);
}

std::vector<ShardRef> Job::Receive(const CrossHostTransfer& shipment) {
  Lock lock(mutex_);
  ThrowIfError(Refusal());
  lock.unlock();
  std::vector<ShardRef> windows = shipping_.Receive(shipment);
  lock.lock();
  const bool may_not_arrive = members_[shipment.host].shipments.has_value() || !failure_.ok();
  lock.unlock();
  if (may_not_arrive) CheckExpected();
  return windows;
}

void Job::CheckExpected() {
  for (const CrossHostTransferManager::Expected& expected : shipping_.expected()) {
    Lock lock(mutex_);
    const std::optional<uint64_t> sent = members_[expected.host].shipments;
    const Status failure = failure_;
    lock.unlock();
    if (!failure.ok()) {
      expected.arrived->Set(failure);
    } else if (sent && expected.number >= *sent) {
      return Break(Deserted(expected.host, self_, "a device_put"));
    }
  }
}

void Job::Break(const Status& cause) {
  Lock lock(mutex_);
  if (!failure_.ok()) return;
  failure_ = cause;
  Broadcast(Encode(Broken{static_cast<uint8_t>(cause.code), cause.message}));
  const std::shared_ptr<Event> meeting = std::move(meeting_);
  changed_.notify_all();
  lock.unlock();
  if (meeting) meeting->Set(cause);
  CheckExpected();
}

Status Job::failure() const {
  const Lock lock(mutex_);
  return failure_;
}

void Job::Handle(int host, const transfer::Frame& frame) {
  if (frame.type == Type::kBroken) {
    const auto broken = Decode<Broken>(frame);
    return Break({static_cast<Code>(broken.code), broken.cause});
  }
  Lock lock(mutex_);
  if (frame.type == Type::kArrived) {
    auto [fingerprint, description, code, error] = Decode<Arrived>(frame);
    roll_.Hear(host, {std::move(fingerprint),
                      std::move(description),
                      {static_cast<Code>(code), std::move(error)}});
  } else if (frame.type == Type::kLeaving) {
    members_[host].shipments = Decode<Leaving>(frame).shipments;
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
    return Break(
        {cause.code, StrCat("Host ", self_, " has lost host ", host, ". ", cause.message)});
  }
  Break({Code::kUnavailable, StrCat("Host ", host, " has crashed or was killed, or host ", self_,
                                    " has lost its connection to it.")});
}

std::optional<Job::Wait> Job::CurrentWait() const {
  const std::vector<CrossHostTransferManager::Expected> expected = shipping_.expected();
  const Lock lock(mutex_);
  if (meeting_) return Wait{roll_.Missing(), roll_.own().description, meeting_since_};
  if (!expected.empty()) {
    const auto oldest =
        std::ranges::min_element(expected, {}, &CrossHostTransferManager::Expected::since);
    return Wait{{oldest->host}, "a device_put", oldest->since};
  }
  if (!members_[self_].has_left || Staying().empty()) return std::nullopt;
  return Wait{Staying(), "its exit", leaving_since_};
}

bool Job::Leave(transfer::Duration timeout) {
  Lock lock(mutex_);
  Member& own = members_[self_];
  if (!own.shipments) {
    own.shipments = 0;
    leaving_since_ = Clock::now();
    for (int host = 0; host < count(); ++host) {
      if (host != self_) links_.Send(host, Encode(Leaving{shipping_.sent_to(host)}));
    }
  }
  if (const auto expected = shipping_.expected(); !expected.empty()) {
    lock.unlock();
    expected.front().arrived->WaitFor(timeout);
    return false;
  }
  if (!std::exchange(own.has_left, true)) Broadcast(Encode(Left{}));
  return changed_.wait_for(lock, timeout, [this] { return !failure_.ok() || Staying().empty(); });
}

void Job::Close() {
  Lock lock(mutex_);
  is_closed_ = true;
  lock.unlock();
  links_.Close();
  shipping_.Close();
}

Status Job::Refusal() const {
  if (!failure_.ok() || !members_[self_].shipments) return failure_;
  return {Code::kFailedPrecondition,
          "This host has left its job, by exiting or by jax.distributed.shutdown(). It can run "
          "nothing more with the others."};
}

void Job::Broadcast(const std::string& frame) const {
  for (int host = 0; host < count(); ++host) {
    if (host != self_) links_.Send(host, frame);
  }
}

std::vector<int> Job::Staying() const {
  std::vector<int> staying;
  for (int host = 0; host < count(); ++host) {
    if (!members_[host].has_left) staying.push_back(host);
  }
  return staying;
}

}  // namespace pocketpod::hosts
