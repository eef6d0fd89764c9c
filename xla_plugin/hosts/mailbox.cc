#include "xla_plugin/hosts/mailbox.h"

#include <algorithm>

namespace pocketpod::hosts {

void Mailbox::Add(int host, Posted part) {
  const std::scoped_lock lock(mutex_);
  auto& unfinished = senders_[host].unfinished;
  std::string& bytes = unfinished[part.topic];
  bytes = bytes.empty() ? std::move(part.bytes) : std::move(bytes) + part.bytes;
  if (part.is_last == 0) return;
  by_topic_[part.topic].push_back({host, std::move(bytes)});
  unfinished.erase(part.topic);
  changed_.notify_all();
}

void Mailbox::NoteDisconnect(int host) {
  const std::scoped_lock lock(mutex_);
  senders_[host].is_gone = true;
  changed_.notify_all();
}

void Mailbox::NoteFailure(const Status& cause) {
  const std::scoped_lock lock(mutex_);
  failure_ = cause;
  changed_.notify_all();
}

std::optional<Mailbox::Message> Mailbox::Take(std::optional<int> host, uint64_t topic,
                                              transfer::Duration timeout) {
  const transfer::Deadline deadline = transfer::Clock::now() + timeout;
  const auto is_wanted = [host](const Message& each) { return !host || each.host == *host; };
  std::unique_lock lock(mutex_);
  do {
    if (const auto waiting = by_topic_.find(topic); waiting != by_topic_.end()) {
      std::list<Message>& messages = waiting->second;
      if (const auto found = std::ranges::find_if(messages, is_wanted); found != messages.end()) {
        Message message = std::move(*found);
        messages.erase(found);
        if (messages.empty()) by_topic_.erase(waiting);
        return message;
      }
    }
    ThrowIfError(Refusal(host, topic));
  } while (changed_.wait_until(lock, deadline) == std::cv_status::no_timeout);
  return std::nullopt;
}

Status Mailbox::Refusal(std::optional<int> host, uint64_t topic) const {
  const bool is_gone =
      host ? senders_.at(*host).is_gone
           : std::ranges::count(senders_, false, &Sender::is_gone) <= 1;  // This host remains.
  if (!failure_.ok() && (is_gone || topic == kLaunchTopic)) return failure_;
  if (!is_gone) return {};
  return {Code::kUnavailable,
          host ? StrCat("Host ", *host, " has ended.") : "All hosts have ended."};
}

}  // namespace pocketpod::hosts
