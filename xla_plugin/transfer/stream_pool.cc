#include "xla_plugin/transfer/stream_pool.h"

#include <utility>

namespace pocketpod::transfer {

StreamPool::~StreamPool() {
  const std::scoped_lock lock(mutex_);
  is_ending_ = true;
  posted_.notify_all();
}

void StreamPool::Post(Job job) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  if (jobs_.size() > idle_ && threads_.size() < max_streams_) {
    threads_.push_back(StartThread([this] { Work(); }));
  }
  posted_.notify_one();
}

void StreamPool::Work() {
  std::optional<Session> stream;
  while (true) {
    std::unique_lock lock(mutex_);
    ++idle_;
    posted_.wait(lock, [this] { return is_ending_ || !jobs_.empty(); });
    --idle_;
    if (is_ending_) return;
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();

    if (!Catch(job.check_cancelled).ok()) continue;
    const Status status = Catch([&] { Run(job, stream); });
    if (!status.ok()) stream.reset();  // The stream may be in the middle of a range.
    job.done(status);
  }
}

void StreamPool::Run(const Job& job, std::optional<Session>& stream) const {
  if (!stream) stream = dial_(job.check_cancelled);
  stream->Write(Encode(job.range), job.check_cancelled);
  Decode<Data>(stream->Read(job.check_cancelled));
  std::vector<iovec> parts = job.destination->Range(job.range.offset, job.range.length);
  stream->socket->Read(parts, job.check_cancelled, job.progress);
}

}  // namespace pocketpod::transfer
