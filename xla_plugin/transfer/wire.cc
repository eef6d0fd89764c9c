#include "xla_plugin/transfer/wire.h"

#include <algorithm>
#include <cstring>

namespace pocketpod::transfer {
namespace {

constexpr std::string_view kMagic = "ppod";
constexpr size_t kMaxMessageBytes = 1500;

struct Header {
  std::array<char, 4> magic;
  uint16_t version;
  uint16_t type;
  uint32_t body_bytes;
};
static_assert(sizeof(Header) == kFrameHeaderBytes);

Header ReadHeader(std::string_view bytes) {
  Header header = {};
  bytes.copy(reinterpret_cast<char*>(&header), sizeof(header));
  return header;
}

}  // namespace

void FrameParser::Feed(std::string_view bytes) {
  buffer_.erase(0, start_);
  start_ = 0;
  buffer_ += bytes;
}

size_t FrameParser::missing() const {
  const size_t held = buffer_.size() - start_;
  if (held < kFrameHeaderBytes) return kFrameHeaderBytes - held;
  return std::max(held, kFrameHeaderBytes +
                            ReadHeader(std::string_view(buffer_).substr(start_)).body_bytes) -
         held;
}

std::optional<Frame> FrameParser::Next() {
  const std::string_view held = std::string_view(buffer_).substr(start_);
  if (!kMagic.starts_with(held.substr(0, kMagic.size()))) {
    throw Error(Code::kFailedPrecondition,
                "The peer does not speak pocketpod's transfer protocol. Both sides must use "
                "pocketpod.transfer.");
  }
  if (held.size() < kFrameHeaderBytes) return std::nullopt;
  const Header header = ReadHeader(held);
  if (header.version != kProtocolVersion) {
    throw Error(Code::kFailedPrecondition, "The two sides have the protocol versions ",
                header.version, " and ", kProtocolVersion, ". Install the same pocketpod on both.");
  }
  if (header.body_bytes > max_body_bytes_) {
    throw Error(Code::kResourceExhausted, "A header of ", FormatBytes(header.body_bytes),
                " is past the limit of ", FormatBytes(static_cast<int64_t>(max_body_bytes_)), ".");
  }
  if (missing() > 0) return std::nullopt;
  Frame frame = {static_cast<Type>(header.type),
                 std::string(held.substr(kFrameHeaderBytes, header.body_bytes))};
  start_ += kFrameHeaderBytes + header.body_bytes;
  return frame;
}

Failure Failure::Of(uint64_t id, const Status& status) {
  return {id, static_cast<uint8_t>(status.code), status.message.substr(0, kMaxMessageBytes)};
}

Status Failure::status() const {
  const bool is_error = code > 0 && code <= static_cast<uint8_t>(Code::kUnauthenticated);
  return {is_error ? static_cast<Code>(code) : Code::kUnknown,
          Printable(message, kMaxMessageBytes)};
}

Error Malformed() { return Error(Code::kDataLoss, "The peer sent a malformed message."); }

namespace internal {

std::string_view Take(std::string_view& in, size_t bytes) {
  if (bytes > in.size()) throw Malformed();
  const std::string_view taken = in.substr(0, bytes);
  in.remove_prefix(bytes);
  return taken;
}

void WriteHeader(Type type, std::string& frame) {
  Header header = {{},
                   kProtocolVersion,
                   static_cast<uint16_t>(type),
                   static_cast<uint32_t>(frame.size() - sizeof(Header))};
  kMagic.copy(header.magic.data(), kMagic.size());
  std::memcpy(frame.data(), &header, sizeof(header));
}

}  // namespace internal

}  // namespace pocketpod::transfer
