#include "xla_plugin/runtime/launch_queue.h"

#include <algorithm>
#include <utility>

namespace pocketpod {
namespace {

thread_local std::weak_ptr<Event> latest_with_callbacks;

void RunToEnd(Launch& launch) {
  if (launch.spans_hosts()) {
    throw Error(Code::kFailedPrecondition,
                "This process was forked from a host, and cannot run programs with the others.");
  }
  if (launch.NextDependency()) {
    throw Error(Code::kFailedPrecondition,
                "This process was forked while an input was still being computed. Start processes "
                "with multiprocessing's 'spawn' method.");
  }
  if (const auto completion = launch.Start(/*engine_is_idle=*/false)) {
    launch.ready()->Set(Catch([&] { completion->Wait(); }));
  }
}

}  // namespace

LaunchQueue::~LaunchQueue() {
  Close(/*cancel=*/true);
  Lock lock(*mutex_);
  changed_.wait(lock, [this] { return lanes_.empty(); });
}

void LaunchQueue::Submit(std::unique_ptr<Launch> launch) {
  if (!has_workers_) return RunToEnd(*launch);
  if (launch->may_block()) latest_with_callbacks = launch->ready();
  Lock lock(*mutex_);
  if (closed_ && in_flight_that_may_block_ == 0) {
    const Status refusal = {Code::kCancelled,
                            "pocketpod runs nothing more: the process is exiting."};
    lock.unlock();
    launch->Fail(refusal);
    ThrowIfError(refusal);
  }
  const std::shared_ptr<Lane> lane = LaneOfThisThread();
  if (!lane->starting && lane->waiting.empty() && HasRoom(*lane, *launch) && !launch->may_block() &&
      !launch->NextDependency()) {
    lane->starting = true;
    const Status status = Start(lock, *lane, std::move(launch));
    lane->starting = false;
    Schedule();
    ThrowIfError(status);
    return;
  }
  lane->waiting.push_back(std::move(launch));
  Schedule();
  if (lane->waiting.size() > kMaxWaiting) {
    lock.unlock();
    engine_.WhileUnlocked([&] { ApplyBackpressure(*lane); });
  }
}

void LaunchQueue::ApplyBackpressure(const Lane& lane) {
  // The wait is bounded so that Ctrl-C gets through, and is skipped when nothing is running: the
  // missing input may be this very thread's to deliver.
  Lock lock(*mutex_);
  changed_.wait_for(lock, std::chrono::seconds(1), [&] {
    return lane.waiting.size() <= kMaxWaiting ||
           (lane.parked && in_flight_ == 0 && !lane.waiting.front()->awaits_other_hosts());
  });
}

void LaunchQueue::Close(bool cancel) {
  std::list<std::unique_ptr<Launch>> cancelled;
  {
    const Lock lock(*mutex_);
    closed_ = true;
    const bool stuck = std::ranges::all_of(lanes_, &Lane::parked) && in_flight_ == 0;
    if (!cancel && !stuck) return;
    for (const auto& lane : lanes_) {
      cancelled.splice(cancelled.end(), lane->waiting);
      lane->parked = false;
    }
    Schedule();
  }
  for (const auto& launch : cancelled) {
    launch->Fail({Code::kCancelled, "The process exited before this program started."});
  }
}

std::shared_ptr<Event> LaunchQueue::LatestWithCallbacks() {
  std::shared_ptr<Event> end = latest_with_callbacks.lock();
  return end ? std::move(end) : Event::Finished();
}

bool LaunchQueue::AwaitIdle(std::chrono::milliseconds timeout) {
  Lock lock(*mutex_);
  return changed_.wait_for(lock, timeout, [this] { return lanes_.empty(); });
}

std::shared_ptr<LaunchQueue::Lane> LaunchQueue::LaneOfThisThread() {
  for (const auto& lane : lanes_) {
    if (lane->owner == std::this_thread::get_id()) return lane;
  }
  lanes_.push_back(std::make_shared<Lane>());
  lanes_.back()->owner = std::this_thread::get_id();
  return lanes_.back();
}

bool LaunchQueue::HasRoom(const Lane& lane, const Launch& launch) const {
  if (in_flight_ < kMaxInFlight) return true;
  // All that is in flight may be waiting for a callback, which must get to run its own launches.
  return in_flight_that_may_block_ > 0 && lane.in_flight_launches.empty() &&
         (launch.devices() == 1 || in_flight_ < kMaxInFlightForCallbacks);
}

Status LaunchQueue::Start(Lock& lock, Lane& lane, std::unique_ptr<Launch> launch) {
  InFlightLaunch in_flight = {
      .completion = {}, .ready = launch->ready(), .may_block = launch->may_block()};
  const bool idle = in_flight_++ == 0;
  if (in_flight.may_block) {
    ++in_flight_that_may_block_;
    // Its callbacks may run on this thread, and their launches must not join this lane.
    if (lane.owner == std::this_thread::get_id()) lane.owner = {};
    Schedule();
  }
  lock.unlock();

  Status status = Catch([&] { in_flight.completion = launch->Start(idle); });
  if (!status.ok()) launch->Fail(status);
  launch.reset();

  lock.lock();
  if (in_flight.completion) {
    lane.in_flight_launches.push_back(std::move(in_flight));
  } else {
    Retire(in_flight);
  }
  return status;
}

void LaunchQueue::Retire(const InFlightLaunch& in_flight) {
  --in_flight_;
  if (in_flight.may_block) --in_flight_that_may_block_;
}

void LaunchQueue::Schedule() {
  for (const auto& lane : lanes_) {
    if (!lane->waiting.empty() && !lane->starting && !lane->parked &&
        HasRoom(*lane, *lane->waiting.front())) {
      lane->starting = true;
      workers_.Post([this, lane] { StartWaiting(lane); });
    }
    if (!lane->in_flight_launches.empty() && !lane->awaiting_completion) {
      lane->awaiting_completion = true;
      workers_.Post([this, lane] { AwaitCompletions(*lane); });
    }
  }
  lanes_.remove_if([](const auto& lane) {
    return lane->waiting.empty() && !lane->starting && !lane->awaiting_completion;
  });
  changed_.notify_all();
}

void LaunchQueue::StartWaiting(const std::shared_ptr<Lane>& lane) {
  Lock lock(*mutex_);
  std::shared_ptr<Event> dependency;
  while (!lane->waiting.empty() && HasRoom(*lane, *lane->waiting.front())) {
    dependency = lane->waiting.front()->NextDependency();
    if (dependency) break;
    std::unique_ptr<Launch> launch = std::move(lane->waiting.front());
    lane->waiting.pop_front();
    Start(lock, *lane, std::move(launch));
    Schedule();
  }
  lane->starting = false;
  lane->parked = dependency != nullptr;
  Schedule();
  if (!dependency) return;
  auto resume = [this, lane, mutex = mutex_](const Status& /*status*/) {
    const Lock lock(*mutex);
    if (std::exchange(lane->parked, false)) Schedule();  // Cancelling unparks every lane.
  };
  lock.unlock();
  dependency->OnSet(std::move(resume));
}

void LaunchQueue::AwaitCompletions(Lane& lane) {
  Lock lock(*mutex_);
  while (!lane.in_flight_launches.empty()) {
    InFlightLaunch& in_flight = lane.in_flight_launches.front();
    lock.unlock();
    Status status = Catch([&] { in_flight.completion->Wait(); });
    in_flight.completion.reset();
    in_flight.ready->Set(std::move(status));
    lock.lock();
    Retire(in_flight);
    lane.in_flight_launches.pop_front();
    lane.awaiting_completion = !lane.in_flight_launches.empty();
    Schedule();
  }
}

}  // namespace pocketpod
