#include "xla_plugin/runtime/event.h"

#include <utility>

namespace pocketpod {

std::shared_ptr<Event> Event::Finished() {
  // A set event never changes, so callers share one. Non-owning pointers avoid reference counting.
  static const auto* const succeeded = new std::shared_ptr<Event>(Finished(Status()));
  return {std::shared_ptr<void>(), succeeded->get()};
}

std::shared_ptr<Event> Event::Finished(Status status) {
  auto event = std::make_shared<Event>();
  event->Set(std::move(status));
  return event;
}

void Event::Set(Status status) {
  std::vector<Callback> callbacks;
  {
    const std::scoped_lock lock(mutex_);
    if (is_set()) return;
    status_ = std::move(status);
    is_set_.store(true, std::memory_order_release);
    callbacks.swap(callbacks_);
    set_.notify_all();
  }
  for (const Callback& callback : callbacks) callback(status_);
}

void Event::OnSet(Callback callback) {
  if (!is_set()) {
    const std::scoped_lock lock(mutex_);
    if (!is_set()) {
      callbacks_.push_back(std::move(callback));
      return;
    }
  }
  callback(status_);
}

void Event::WaitFor(std::chrono::nanoseconds timeout) {
  std::unique_lock lock(mutex_);
  set_.wait_for(lock, timeout, [this] { return is_set(); });
}

const Status& Event::Wait() {
  std::unique_lock lock(mutex_);
  set_.wait(lock, [this] { return is_set(); });
  return status_;
}

}  // namespace pocketpod
