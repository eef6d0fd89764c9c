#ifndef XLA_PLUGIN_TRANSFER_STREAM_WRITER_H_
#define XLA_PLUGIN_TRANSFER_STREAM_WRITER_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "xla_plugin/transfer/selection.h"
#include "xla_plugin/transfer/socket.h"

namespace pocketpod::transfer {

// Writes ranges of selections to one socket. Short runs are gathered into a buffer first.
//
// The pages of a long run are spliced and not copied, so a reader on this machine copies straight
// out of the array. But it gets the pages as they are by then, and must have the server confirm
// afterwards that they were still held.
class StreamWriter {
 public:
  explicit StreamWriter(const Socket& socket);

  void Write(const Selection& selection, int64_t offset, int64_t length,
             const CancellationCheck& check_cancelled);

 private:
  // Sends `run` without a copy and removes what was sent. Some is left if the system forbids that.
  void Splice(std::string_view& run, const CancellationCheck& check_cancelled);

  const Socket& socket_;
  std::string gathered_;
  // The ends of the pipe that spliced pages go through, if there is one.
  Descriptor into_pipe_;
  Descriptor out_of_pipe_;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_STREAM_WRITER_H_
