#include "xla_plugin/transfer/session.h"

#include <optional>
#include <string>
#include <utility>

namespace pocketpod::transfer {

Frame ReadFrame(const Socket& socket, Authenticator* authenticator,
                const CancellationCheck& patience) {
  FrameParser parser(kSmallFrameBytes, authenticator);
  while (true) {
    if (std::optional<Frame> frame = parser.Next()) return *std::move(frame);
    std::string bytes(parser.missing(), '\0');
    iovec part = {bytes.data(), bytes.size()};
    socket.Read({&part, 1}, patience);
    parser.Feed(bytes);
  }
}

void Session::Write(std::string_view frame, const CancellationCheck& patience) {
  socket->Write(WithTags(frame, outgoing), patience);
}

void Session::SayWhy(const Status& error) {
  Catch([&] { socket->TryWrite(WithTags(Encode(Failure::Of(0, error)), outgoing)); });
}

}  // namespace pocketpod::transfer
