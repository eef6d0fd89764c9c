#include "xla_plugin/transfer/offer_table.h"

#include <algorithm>
#include <string>

#include "xla_plugin/transfer/crypto.h"

namespace pocketpod::transfer {
namespace {

constexpr uint64_t kMaxTimeoutMilliseconds = uint64_t{1} << 40;
constexpr Duration kGraceForDone = std::chrono::milliseconds(250);
constexpr Duration kAcknowledgementTimeout = std::chrono::seconds(2);

// Returns the first and the last line, which in a traceback are the ones that name the cause.
std::string FirstAndLastLine(std::string_view message) {
  constexpr size_t kMaxLineBytes = 600;
  message = message.substr(0, message.find_last_not_of('\n') + 1);
  const std::string_view first = message.substr(0, message.find('\n'));
  if (first.size() == message.size()) return std::string(first.substr(0, 2 * kMaxLineBytes));
  const std::string_view last = message.substr(message.rfind('\n') + 1);
  return StrCat(first.substr(0, kMaxLineBytes), " ... ", last.substr(0, kMaxLineBytes));
}

// Returns the error for a pull of an offer that has already ended.
Status Refusal(const Status& final_status) {
  if (!final_status.ok()) return final_status;
  return {Code::kFailedPrecondition,
          "This uuid was already pulled. An offer serves one pull, so use a new uuid for each."};
}

}  // namespace

void OfferTable::Add(uint64_t uuid, const std::shared_ptr<Offer>& offer, Deadline deadline) {
  offer->OnOutcome([weak = weak_from_this(), uuid] {
    if (const auto table = weak.lock()) {
      const std::scoped_lock lock(table->mutex_);
      table->Advance(uuid);
    }
  });
  std::unique_lock lock(mutex_);
  if (IsStillPending(uuid, lock)) {
    throw Error(Code::kAlreadyExists, "The uuid ", uuid,
                " is offered twice. Use a new one for each offer, or cancel the first.");
  }
  if (is_closed_) throw Error(Code::kFailedPrecondition, "The transfer server is closed.");
  if (offers_ >= limits_.offers) {
    throw Error(
        Code::kResourceExhausted, "The limit of ", limits_.offers,
        " pending offers is reached. Have some pulled, cancel them, or give them timeouts.");
  }
  ++offers_;
  Entry& entry = entries_[uuid];
  entry.offer = offer;
  entry.deadline = deadline;
  offer_deadlines_.emplace(deadline, uuid);
  WakeBy(deadline);
  for (const PullKey& key : std::list(entry.queue)) Check(key, *offer);
  Advance(uuid);
}

bool OfferTable::Withdraw(uint64_t uuid) {
  std::unique_lock lock(mutex_);
  if (!IsStillPending(uuid, lock)) return false;
  Retire(uuid, {Code::kCancelled, "The offer was cancelled."});
  return true;
}

std::optional<Status> OfferTable::Await(uint64_t uuid, Deadline deadline) {
  std::unique_lock lock(mutex_);
  const auto is_gone = [&] { return !entries_.contains(uuid) || !entries_.at(uuid).offer; };
  if (!changed_.wait_until(lock, deadline, is_gone)) return std::nullopt;
  if (const auto final_status = final_statuses_.find(uuid); final_status != final_statuses_.end())
    return final_status->second;
  return Status{Code::kNotFound, StrCat("The uuid ", uuid, " was never offered, or long ago.")};
}

void OfferTable::Handle(Channel& channel, const Frame& frame) {
  if (frame.type == Type::kPull) {
    auto request = Decode<PullRequest>(frame);
    Validate(request.manifest);
    const std::scoped_lock lock(mutex_);
    Enqueue(channel, std::move(request), frame.body.size());
    return;
  }
  const bool is_done = frame.type == Type::kDone;
  const PullKey key = {&channel, is_done ? Decode<Done>(frame).id : Decode<Cancel>(frame).id};
  const std::scoped_lock lock(mutex_);
  if (!pulls_.contains(key)) return;  // The pull has been refused meanwhile.
  if (!is_done) {
    Advance(Drop(key));
  } else if (pulls_.at(key).is_served) {
    Finish(key);
  } else {
    throw Malformed();
  }
}

void OfferTable::Forget(Channel& channel) {
  const std::scoped_lock lock(mutex_);
  std::set<uint64_t> uuids;
  for (auto next = pulls_.lower_bound({&channel, 0});
       next != pulls_.end() && next->first.first == &channel;) {
    uuids.insert(Drop((next++)->first));
  }
  for (const uint64_t uuid : uuids) Advance(uuid);
}

std::shared_ptr<const Claim> OfferTable::Find(uint64_t ticket) {
  const std::scoped_lock lock(mutex_);
  const auto found = claims_.find(ticket);
  return found == claims_.end() ? nullptr : found->second;
}

Deadline OfferTable::Expire() {
  const std::scoped_lock lock(mutex_);
  const Deadline now = Clock::now();
  const auto first = [](const auto& set) { return set.empty() ? kNever : set.begin()->first; };
  while (first(offer_deadlines_) <= now) {
    const uint64_t uuid = offer_deadlines_.begin()->second;
    if (Entry& entry = entries_.at(uuid); IsAnswered(entry) && !entry.had_grace) {
      offer_deadlines_.erase(offer_deadlines_.begin());
      entry.had_grace = true;
      entry.deadline = now + kGraceForDone;
      offer_deadlines_.emplace(entry.deadline, uuid);
      continue;
    }
    Retire(uuid, {Code::kDeadlineExceeded,
                  "The offer has expired: its timeout passed before it was pulled."});
  }
  while (first(pull_deadlines_) <= now) {
    const PullKey key = pull_deadlines_.begin()->second;
    const uint64_t uuid = pulls_.at(key).uuid;
    Refuse(key, {Code::kDeadlineExceeded, "The pull's timeout has passed."});
    Advance(uuid);
  }
  return next_expiry_ = std::min(first(offer_deadlines_), first(pull_deadlines_));
}

void OfferTable::Close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  while (!entries_.empty()) {
    Retire(entries_.begin()->first, {Code::kUnavailable, "The transfer server was closed."});
  }
}

bool OfferTable::IsStillPending(uint64_t uuid, std::unique_lock<std::mutex>& lock) {
  const auto is_known = [&] { return !entries_.contains(uuid) || !IsAnswered(entries_.at(uuid)); };
  if (!changed_.wait_until(lock, Clock::now() + kAcknowledgementTimeout, is_known)) {
    Finish(entries_.at(uuid).queue.front());
  }
  return entries_.contains(uuid) && entries_.at(uuid).offer;
}

bool OfferTable::IsAnswered(const Entry& entry) const {
  if (entry.queue.empty()) return false;
  const Pull& first = pulls_.at(entry.queue.front());
  return first.is_served && first.ticket == 0;
}

void OfferTable::Enqueue(Channel& channel, PullRequest request, size_t bytes) {
  const PullKey key = {&channel, request.id};
  if (pulls_.contains(key)) throw Malformed();
  const auto entry = entries_.find(request.uuid);
  const std::shared_ptr<Offer> offer = entry == entries_.end() ? nullptr : entry->second.offer;
  if (const auto final_status = final_statuses_.find(request.uuid);
      !offer && final_status != final_statuses_.end()) {
    return channel.Send(Encode(Failure::Of(request.id, Refusal(final_status->second))));
  }
  if (pulls_.size() >= limits_.waiting_pulls || pull_bytes_ + bytes > limits_.waiting_bytes) {
    const std::string message = StrCat(
        "The server has reached its limit of ", limits_.waiting_pulls, " waiting pulls, or of ",
        FormatBytes(static_cast<int64_t>(limits_.waiting_bytes)), " in their headers.");
    return channel.Send(Encode(Failure::Of(request.id, {Code::kResourceExhausted, message})));
  }
  std::list<PullKey>& queue = entries_[request.uuid].queue;
  Pull& pull = pulls_[key];
  pull.uuid = request.uuid;
  pull.wanted = std::move(request.manifest);
  pull.bytes = bytes;
  pull.in_queue = queue.insert(queue.end(), key);
  pull_bytes_ += bytes;
  if (request.timeout_ms > 0 && request.timeout_ms < kMaxTimeoutMilliseconds) {
    pull.deadline = Clock::now() + std::chrono::milliseconds(request.timeout_ms);
  }
  pull_deadlines_.emplace(pull.deadline, key);
  WakeBy(pull.deadline);
  if (offer) Check(key, *offer);
  Advance(request.uuid);
}

void OfferTable::Check(PullKey key, const Offer& offer) {
  const Pull& pull = pulls_.at(key);
  if (const Status match = Catch([&] { CheckMatch(offer.manifest(), pull.wanted); }); !match.ok()) {
    Refuse(key, match);
  } else if (!offer.outcome() || pull.in_queue != entries_.at(pull.uuid).queue.begin()) {
    key.first->Send(Encode(Found{key.second}));
  }
}

void OfferTable::Advance(uint64_t uuid) {
  const auto found = entries_.find(uuid);
  if (found == entries_.end()) return;
  const std::shared_ptr<Offer>& offer = found->second.offer;
  const std::list<PullKey>& queue = found->second.queue;
  if (!offer) {
    if (queue.empty()) entries_.erase(found);
    return;
  }
  const std::optional<Status> outcome = offer->outcome();
  if (outcome && !outcome->ok()) {
    Retire(uuid, {outcome->code,
                  StrCat("An offered array failed: ", FirstAndLastLine(outcome->message))});
  } else if (outcome && !queue.empty() && !pulls_.at(queue.front()).is_served) {
    Serve(queue.front(), offer);
  }
}

void OfferTable::Serve(PullKey key, const std::shared_ptr<Offer>& offer) {
  Pull& pull = pulls_.at(key);
  pull.is_served = true;
  Selection selection(offer, std::move(pull.wanted));
  if (selection.bytes() <= kInlineBytes) {
    Inline answer = {key.second, {}};
    selection.ForEachRun(0, selection.bytes(), [&](std::string_view run) { answer.bytes += run; });
    return key.first->Send(Encode(answer));
  }
  pull.ticket = RandomNumber();
  claims_[pull.ticket] = std::make_shared<Claim>(std::move(selection));
  key.first->Send(Encode(Grant{key.second, pull.ticket}));
}

void OfferTable::Finish(PullKey key) {
  if (pulls_.at(key).ticket != 0) key.first->Send(Encode(Confirm{key.second}));
  Retire(Drop(key), {});
}

uint64_t OfferTable::Drop(PullKey key) {
  const Pull pull = std::move(pulls_.extract(key).mapped());
  entries_.at(pull.uuid).queue.erase(pull.in_queue);
  pull_deadlines_.erase({pull.deadline, key});
  pull_bytes_ -= pull.bytes;
  if (const auto claim = claims_.extract(pull.ticket)) claim.mapped()->is_revoked = true;
  changed_.notify_all();
  return pull.uuid;
}

void OfferTable::Refuse(PullKey key, const Status& error) {
  key.first->Send(Encode(Failure::Of(key.second, error)));
  Drop(key);
}

void OfferTable::Retire(uint64_t uuid, const Status& final_status) {
  const Entry& entry = entries_.at(uuid);
  while (!entry.queue.empty()) Refuse(entry.queue.front(), Refusal(final_status));
  offer_deadlines_.erase({entry.deadline, uuid});
  if (entry.offer) --offers_;
  entries_.erase(uuid);
  if (final_statuses_.insert_or_assign(uuid, final_status).second)
    final_status_order_.push_back(uuid);
  if (final_status_order_.size() > limits_.remembered_uuids) {
    final_statuses_.erase(final_status_order_.front());
    final_status_order_.pop_front();
  }
  changed_.notify_all();
}

void OfferTable::WakeBy(Deadline deadline) {
  if (deadline >= next_expiry_) return;
  next_expiry_ = deadline;
  wakeup_.Signal();
}

}  // namespace pocketpod::transfer
