#include "xla_plugin/kernels/scheduler.h"

#include <algorithm>
#include <set>
#include <utility>

namespace pocketpod::kernels {

Scheduler::Scheduler(const Mesh& mesh) : mesh_(mesh), labels_(mesh.cores(), 1) {
  for (int64_t core = 1; core < mesh.cores(); ++core) ready_.push_back(core);
}

void Scheduler::Block(Wait wait) {
  waiters_.emplace(wait.semaphore, current_);
  waits_.emplace(current_, std::move(wait));
}

void Scheduler::Notify(const Semaphore& semaphore) {
  for (auto [waiter, end] = waiters_.equal_range(&semaphore); waiter != end;) {
    const int64_t core = waiter->second;
    const Wait& wait = waits_.at(core);
    if (!wait.semaphore->TryTake(wait.amount)) {
      ++waiter;
      continue;
    }
    ready_.push_back(core);
    waits_.erase(core);
    waiter = waiters_.erase(waiter);
  }
}

int64_t Scheduler::Yield(int64_t label) {
  labels_[current_] = label;
  if (label != kEnd && !waits_.contains(current_)) ready_.push_back(current_);
  if (ready_.empty()) {
    if (!waits_.empty()) ReportDeadlock();
    return kEnd;
  }
  current_ = ready_.front();
  ready_.pop_front();
  return labels_[current_];
}

void Scheduler::ReportDeadlock() const {
  constexpr size_t kMostListed = 8;
  // One core of each line comes first, so that the odd one out among hundreds is not cut off.
  std::vector<const Wait*> listed;
  std::vector<const Wait*> repeats;
  std::set<std::string> lines;
  for (const auto& [core, wait] : waits_) {
    (lines.insert(wait.place.line).second ? listed : repeats).push_back(&wait);
  }
  listed.insert(listed.end(), repeats.begin(), repeats.end());
  listed.resize(std::min(listed.size(), kMostListed));

  std::string text = "Nothing is left to signal what it waits for. On a TPU this deadlock hangs.";
  for (const Wait* wait : listed) {
    text += StrCat("\n  It waits", mesh_.Describe(wait->place), " for the semaphore ", wait->name,
                   " to reach ", wait->amount, ", which is at ", wait->semaphore->count(), ".");
  }
  if (waits_.size() > listed.size()) {
    text += StrCat("\n  ", waits_.size() - listed.size(), " more cores wait.");
  }
  if (const auto ended = std::ranges::count(labels_, kEnd); ended > 0) {
    const int64_t first = std::ranges::find(labels_, kEnd) - labels_.begin();
    text += StrCat("\n  It has ended", mesh_.Describe({.line = {}, .step = {}, .core = first}),
                   ended > 1 ? StrCat(" and on ", ended - 1, " more.") : ".");
  }
  Fault(text);
}

}  // namespace pocketpod::kernels
