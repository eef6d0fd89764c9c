#include "xla_plugin/transfer/wire.h"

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

std::string WithTags(std::string_view frame, Authenticator& authenticator) {
  std::string tagged;
  tagged.reserve(frame.size() + (2 * Authenticator::kTagBytes));
  authenticator.Append(frame.substr(0, kFrameHeaderBytes), tagged);
  authenticator.Append(frame.substr(kFrameHeaderBytes), tagged);
  return tagged;
}

void FrameParser::Feed(std::string_view bytes) {
  buffer_.erase(0, start_);
  start_ = 0;
  buffer_ += bytes;
}

size_t FrameParser::missing() const {
  const size_t part = announced_ ? announced_->body_bytes : kFrameHeaderBytes;
  return part + tag_bytes_ - (buffer_.size() - start_);
}

std::optional<Frame> FrameParser::Next() {
  if (!announced_) announced_ = TakeHeader();
  if (!announced_) return std::nullopt;
  const auto [type, body_bytes] = *announced_;
  const std::optional<std::string_view> body = TakePart(body_bytes);
  if (!body) return std::nullopt;
  announced_.reset();
  return Frame{type, std::string(*body)};
}

std::optional<std::string_view> FrameParser::TakePart(size_t bytes) {
  const std::string_view tagged = std::string_view(buffer_).substr(start_, bytes + tag_bytes_);
  if (tagged.size() < bytes + tag_bytes_) return std::nullopt;
  if (authenticator_ != nullptr && !authenticator_->Verify(tagged)) {
    throw Error(Code::kUnauthenticated,
                "A frame failed authentication, so the connection was closed. Something between "
                "the two sides has altered, injected, replayed, reordered or dropped one.");
  }
  start_ += tagged.size();
  return tagged.substr(0, bytes);
}

std::optional<FrameParser::Announced> FrameParser::TakeHeader() {
  // After the handshake the peer is known to speak the protocol, and only the tag can be wrong.
  if (authenticator_ == nullptr &&
      !kMagic.starts_with(std::string_view(buffer_).substr(start_, kMagic.size()))) {
    throw Error(Code::kFailedPrecondition,
                "The peer does not speak pocketpod's transfer protocol. Both sides must use "
                "pocketpod.transfer.");
  }
  const std::optional<std::string_view> bytes = TakePart(kFrameHeaderBytes);
  if (!bytes) return std::nullopt;
  const Header header = ReadHeader(*bytes);
  if (header.version != kProtocolVersion) {
    throw Error(Code::kFailedPrecondition, "The two sides have the protocol versions ",
                header.version, " and ", kProtocolVersion, ". Install the same pocketpod on both.");
  }
  if (header.body_bytes > max_body_bytes_) {
    throw Error(Code::kResourceExhausted, "A header of ", FormatBytes(header.body_bytes),
                " is past the limit of ", FormatBytes(static_cast<int64_t>(max_body_bytes_)), ".");
  }
  return Announced{static_cast<Type>(header.type), header.body_bytes};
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
