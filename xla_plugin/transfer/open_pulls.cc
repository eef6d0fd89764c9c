#include "xla_plugin/transfer/open_pulls.h"

#include <algorithm>
#include <string_view>

namespace pocketpod::transfer {
namespace {

using Stage = OpenPull::Stage;

// Each check visits all pulls, so deadlines that are this close together are met at once.
constexpr Duration kBetweenChecks = std::chrono::milliseconds(5);

double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

std::string_view WaitReason(Stage stage, bool is_connected) {
  if (!is_connected) return "the server has not answered";
  if (stage == Stage::kAsked) return "no offer with that uuid was found, or the server has stalled";
  if (stage == Stage::kFound) return "the offer is there, but its arrays have not become ready";
  return "the peer has stalled, or the arrays need longer to arrive";
}

}  // namespace

bool OpenPull::Advance(Stage next) {
  last_progress = Clock::now();
  Stage before = stage;
  while (before < next && !stage.compare_exchange_weak(before, next)) {
  }
  return before < next;
}

bool OpenPulls::Add(std::shared_ptr<OpenPull> open) {
  const std::scoped_lock lock(mutex_);
  const Deadline due = std::min(DeadlineOf(*open), WarningOf(*open));
  const uint64_t id = open->id;
  pulls_.emplace(id, std::move(open));
  return due < std::exchange(next_check_, std::min(due, next_check_));
}

std::shared_ptr<OpenPull> OpenPulls::Find(uint64_t id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = pulls_.find(id);
  return found == pulls_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<OpenPull>> OpenPulls::All() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<OpenPull>> all;
  all.reserve(pulls_.size());
  for (const auto& [_, open] : pulls_) all.push_back(open);
  return all;
}

bool OpenPulls::empty() const {
  const std::scoped_lock lock(mutex_);
  return pulls_.empty();
}

bool OpenPulls::End(OpenPull& open, const Status& status) {
  if (!open.Advance(Stage::kEnded)) return false;
  {
    const std::scoped_lock lock(mutex_);
    pulls_.erase(open.id);
  }
  open.pull.done(
      status.ok() ? status : Status{status.code, StrCat(Name(open), " failed. ", status.message)});
  return true;
}

std::vector<std::pair<std::shared_ptr<OpenPull>, Status>> OpenPulls::Overdue(bool is_connected) {
  std::vector<std::pair<std::shared_ptr<OpenPull>, Status>> overdue;
  const std::scoped_lock lock(mutex_);
  const Deadline now = Clock::now();
  if (now < next_check_) return overdue;
  Deadline next = kNever;
  for (const auto& [_, open] : pulls_) {
    const std::string_view reason = WaitReason(open->stage, is_connected);
    if (WarningOf(*open) <= now) {
      open->has_warned = true;
      warn_(StrCat(Name(*open), " has waited ", Seconds(limits_.warning), " s: ", reason,
                   ". It fails after ", Seconds(limits_.idle_timeout), " s."));
    }
    if (DeadlineOf(*open) > now) {
      next = std::min({next, DeadlineOf(*open), WarningOf(*open)});
      continue;
    }
    const std::optional<Duration>& timeout = open->pull.timeout;
    const std::string message =
        StrCat("It timed out after ", Seconds(timeout.value_or(limits_.idle_timeout)),
               " s: ", reason, timeout ? "." : ". To wait longer, pass a timeout.");
    overdue.emplace_back(open, Status{Code::kDeadlineExceeded, message});
  }
  next_check_ = std::max(next, now + kBetweenChecks);
  return overdue;
}

Deadline OpenPulls::next_check() const {
  const std::scoped_lock lock(mutex_);
  return next_check_;
}

Deadline OpenPulls::DeadlineOf(const OpenPull& open) const {
  const std::optional<Duration>& timeout = open.pull.timeout;
  return timeout ? open.start + *timeout : open.last_progress.load() + limits_.idle_timeout;
}

Deadline OpenPulls::WarningOf(const OpenPull& open) const {
  const bool may_warn = !open.pull.timeout && !open.has_warned && open.stage == Stage::kAsked;
  return may_warn ? open.start + limits_.warning : kNever;
}

std::string OpenPulls::Name(const OpenPull& open) const {
  return StrCat("The pull of uuid ", open.pull.uuid, " from ", server_);
}

}  // namespace pocketpod::transfer
