// Frames and the messages in them. docs/transfer-protocol.md describes both.

#ifndef XLA_PLUGIN_TRANSFER_WIRE_H_
#define XLA_PLUGIN_TRANSFER_WIRE_H_

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/transfer/crypto.h"
#include "xla_plugin/transfer/manifest.h"

namespace pocketpod::transfer {

inline constexpr uint16_t kProtocolVersion = 2;
inline constexpr size_t kFrameHeaderBytes = 12;
// The size limit of every frame but those of an authenticated control connection.
inline constexpr size_t kSmallFrameBytes = 8192;

// NOLINTNEXTLINE(performance-enum-size): it has this size on the wire.
enum class Type : uint16_t {
  kGreeting = 1,
  kHello,
  kWelcome,
  kFailure,
  kPull,
  kFound,
  kInline,
  kGrant,
  kDone,
  kConfirm,
  kCancel,
  kFetch,
  kData,
  // The rest pass between the hosts of a job; see hosts/messages.h.
  kJoined,
  kArrived,
  kLeaving,
  kLeft,
  kBroken,
  kReleased,
  kPosted,
};

struct Frame {
  Type type;
  std::string body;
};

// Returns an encoded frame as it is sent after the handshake: with a tag after its header, and
// another after its body. The first lets the receiver refuse a false length before it waits.
std::string WithTags(std::string_view frame, Authenticator& authenticator);

// Cuts a stream of bytes into frames. It holds only what has really arrived, and throws as soon as
// it has seen a wrong tag, or a header that is not ours, is of another version, or announces too
// much. The parser cannot be used after it has thrown.
class FrameParser {
 public:
  // Frames have tags if there is an `authenticator`, which must outlive the parser.
  FrameParser(size_t max_body_bytes, Authenticator* authenticator)
      : max_body_bytes_(max_body_bytes),
        authenticator_(authenticator),
        tag_bytes_(authenticator != nullptr ? Authenticator::kTagBytes : 0) {}

  void Feed(std::string_view bytes);
  std::optional<Frame> Next();

  // Returns how many more bytes the parser needs, once Next has returned nothing.
  size_t missing() const;

 private:
  struct Announced {
    Type type;
    size_t body_bytes;
  };

  // Takes the next header or body and checks its tag. Returns nothing if it is incomplete.
  std::optional<std::string_view> TakePart(size_t bytes);
  std::optional<Announced> TakeHeader();

  size_t max_body_bytes_;
  Authenticator* authenticator_;
  size_t tag_bytes_;
  std::string buffer_;
  size_t start_ = 0;
  std::optional<Announced> announced_;  // This is set between a header and its body.
};

// Each message lists its fields in their order on the wire. The puller gives each pull an `id`.

struct Greeting {
  static constexpr Type kType = Type::kGreeting;
  Salt salt = {};
  PublicKey public_key = {};
  static auto Fields(auto& m) { return std::tie(m.salt, m.public_key); }
};

struct Hello {
  static constexpr Type kType = Type::kHello;
  PublicKey public_key = {};
  uint8_t is_stream = 0;
  Key proof = {};
  static auto Fields(auto& m) { return std::tie(m.public_key, m.is_stream, m.proof); }
};

struct Welcome {
  static constexpr Type kType = Type::kWelcome;
  // Names the server's socket for processes of its own machine, or is zero.
  uint64_t local_socket = 0;
  Key proof = {};
  static auto Fields(auto& m) { return std::tie(m.local_socket, m.proof); }
};

struct Failure {
  static constexpr Type kType = Type::kFailure;
  uint64_t id = 0;  // Zero means that the whole connection has failed.
  uint8_t code = 0;
  std::string message;
  static auto Fields(auto& m) { return std::tie(m.id, m.code, m.message); }

  static Failure Of(uint64_t id, const Status& status);
  // Returns a status that is an error and is fit to print, whatever the peer sent.
  Status status() const;
};

struct PullRequest {
  static constexpr Type kType = Type::kPull;
  uint64_t id = 0;
  uint64_t uuid = 0;
  uint64_t timeout_ms = 0;  // Zero means no timeout.
  Manifest manifest;
  static auto Fields(auto& m) { return std::tie(m.id, m.uuid, m.timeout_ms, m.manifest); }
};

template <Type type>
struct Notice {
  static constexpr Type kType = type;
  uint64_t id = 0;
  static auto Fields(auto& m) { return std::tie(m.id); }
};
using Found = Notice<Type::kFound>;
using Done = Notice<Type::kDone>;
using Confirm = Notice<Type::kConfirm>;
using Cancel = Notice<Type::kCancel>;

struct Inline {
  static constexpr Type kType = Type::kInline;
  uint64_t id = 0;
  std::string bytes;
  static auto Fields(auto& m) { return std::tie(m.id, m.bytes); }
};

struct Grant {
  static constexpr Type kType = Type::kGrant;
  uint64_t id = 0;
  uint64_t ticket = 0;
  static auto Fields(auto& m) { return std::tie(m.id, m.ticket); }
};

struct Fetch {
  static constexpr Type kType = Type::kFetch;
  uint64_t ticket = 0;
  int64_t offset = 0;
  int64_t length = 0;
  static auto Fields(auto& m) { return std::tie(m.ticket, m.offset, m.length); }
};

// The fetched bytes follow this frame, without framing or tags.
struct Data {
  static constexpr Type kType = Type::kData;
  static auto Fields(auto& /*m*/) { return std::tie(); }
};

Error Malformed();

namespace internal {

static_assert(std::endian::native == std::endian::little);

inline auto Fields(auto& m) {
  using Message = std::remove_cvref_t<decltype(m)>;
  if constexpr (std::same_as<Message, Spec>) {
    return std::tie(m.dtype, m.item_bytes, m.dims, m.tile_dims, m.tiles);
  } else if constexpr (std::same_as<Message, Manifest>) {
    return std::tie(m.names, m.containers, m.specs, m.leaves);
  } else {
    return Message::Fields(m);
  }
}

template <typename T>
concept List = requires(T list) { list.resize(0); };

// A plain value is sent as it lies in memory.
template <typename T>
concept Plain = std::integral<T> || std::same_as<T, std::array<uint8_t, sizeof(T)>>;

template <typename T>
void Put(std::string& out, const T& value) {
  if constexpr (Plain<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else if constexpr (List<T>) {
    Put(out, static_cast<uint32_t>(value.size()));
    if constexpr (std::integral<typename T::value_type>) {
      out.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(value[0]));
    } else {
      for (const auto& item : value) Put(out, item);
    }
  } else {
    std::apply([&](const auto&... fields) { (Put(out, fields), ...); }, Fields(value));
  }
}

// Takes `bytes` off the front of `in`.
std::string_view Take(std::string_view& in, size_t bytes);

template <typename T>
void Get(std::string_view& in, T& value) {
  if constexpr (Plain<T>) {
    Take(in, sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
  } else if constexpr (List<T>) {
    // The count is not trusted: memory is allocated only for bytes that have arrived.
    uint32_t count = 0;
    Get(in, count);
    if constexpr (std::integral<typename T::value_type>) {
      const std::string_view items = Take(in, count * sizeof(value[0]));
      value.resize(count);
      items.copy(reinterpret_cast<char*>(value.data()), items.size());
    } else {
      for (; count > 0; --count) Get(in, value.emplace_back());
    }
  } else {
    std::apply([&](auto&... fields) { (Get(in, fields), ...); }, Fields(value));
  }
}

void WriteHeader(Type type, std::string& frame);

}  // namespace internal

// Returns a whole frame, without tags.
template <typename Message>
std::string Encode(const Message& message) {
  std::string frame(kFrameHeaderBytes, '\0');
  internal::Put(frame, message);
  internal::WriteHeader(Message::kType, frame);
  return frame;
}

// Decodes `frame`. Throws if it is another message, with the peer's error if it is a Failure.
template <typename Message>
Message Decode(const Frame& frame) {
  if constexpr (Message::kType != Type::kFailure) {
    if (frame.type == Type::kFailure) ThrowIfError(Decode<Failure>(frame).status());
  }
  if (frame.type != Message::kType) throw Malformed();
  Message message;
  std::string_view rest = frame.body;
  internal::Get(rest, message);
  if (!rest.empty()) throw Malformed();
  return message;
}

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_WIRE_H_
