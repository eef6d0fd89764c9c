#include "xla_plugin/transfer/session.h"

#include <optional>
#include <string>
#include <utility>

namespace pocketpod::transfer {

Frame ReadFrame(const Socket& socket, Authenticator* authenticator,
                const CancellationCheck& check_cancelled) {
  FrameParser parser(kSmallFrameBytes, authenticator);
  while (true) {
    if (std::optional<Frame> frame = parser.Next()) return *std::move(frame);
    std::string bytes(parser.missing(), '\0');
    iovec part = {bytes.data(), bytes.size()};
    socket.Read({&part, 1}, check_cancelled);
    parser.Feed(bytes);
  }
}

void Session::Write(std::string_view frame, const CancellationCheck& check_cancelled) {
  socket->Write(WithTags(frame, outgoing), check_cancelled);
}

void Session::TrySendFailure(const Status& error) {
  Catch([&] { socket->TryWrite(WithTags(Encode(Failure::Of(0, error)), outgoing)); });
}

}  // namespace pocketpod::transfer
