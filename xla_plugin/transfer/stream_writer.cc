#include "xla_plugin/transfer/stream_writer.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace pocketpod::transfer {
namespace {

constexpr size_t kLongRunBytes = size_t{32} << 10;
constexpr size_t kGatheredBytes = size_t{256} << 10;
constexpr int kPipeBytes = 1 << 20;

}  // namespace

StreamWriter::StreamWriter(const Socket& socket) : socket_(socket) {
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_NONBLOCK | O_CLOEXEC) != 0) return;
  out_of_pipe_ = Descriptor(ends[0]);
  into_pipe_ = Descriptor(ends[1]);
  fcntl(into_pipe_.fd(), F_SETPIPE_SZ, kPipeBytes);
}

void StreamWriter::Write(const Selection& selection, int64_t offset, int64_t length,
                         const CancellationCheck& check_cancelled) {
  const auto flush = [&] {
    // Once the last byte is out, the pull may end at any moment, and that must not end the stream.
    if (gathered_.empty()) return;
    check_cancelled();
    socket_.Write(gathered_, check_cancelled);
    gathered_.clear();
  };
  selection.ForEachRun(offset, length, [&](std::string_view run) {
    if (run.size() < kLongRunBytes) {
      gathered_ += run;
      if (gathered_.size() >= kGatheredBytes) flush();
      return;
    }
    flush();
    Splice(run, check_cancelled);
    socket_.Write(run, check_cancelled);
  });
  flush();
}

void StreamWriter::Splice(std::string_view& run, const CancellationCheck& check_cancelled) {
  for (ssize_t in_pipe = 0; !run.empty() && into_pipe_.fd() >= 0;) {
    const iovec pages = {const_cast<char*>(run.data()), run.size()};
    if (in_pipe == 0) in_pipe = vmsplice(into_pipe_.fd(), &pages, 1, SPLICE_F_NONBLOCK);
    const ssize_t sent = in_pipe <= 0 ? 0
                                      : splice(out_of_pipe_.fd(), nullptr, socket_.fd(), nullptr,
                                               in_pipe, SPLICE_F_NONBLOCK);
    if (sent > 0) {
      run.remove_prefix(sent);
      in_pipe -= sent;
    } else if (sent < 0 && errno == EAGAIN) {
      socket_.Await(POLLOUT, check_cancelled);
    } else {  // If the connection itself has failed, the plain write that follows reports it.
      into_pipe_ = Descriptor();
      out_of_pipe_ = Descriptor();
    }
  }
}

}  // namespace pocketpod::transfer
