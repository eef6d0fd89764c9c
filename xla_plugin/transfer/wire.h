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
#include "xla_plugin/transfer/manifest.h"

namespace pocketpod::transfer {

inline constexpr uint16_t kProtocolVersion = 1;
inline constexpr size_t kFrameHeaderBytes = 12;
// For every frame but those of an authenticated control connection.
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
  // Between the hosts of a job; see hosts/messages.h.
  kJoined,
  kArrived,
  kLeaving,
  kLeft,
  kBroken,
};

struct Frame {
  Type type;
  std::string body;
};

// Cuts a stream of bytes into frames. It holds only what has really arrived, and throws as soon as
// it has seen a header that is not ours, is of another version, or announces too much.
class FrameParser {
 public:
  explicit FrameParser(size_t max_body_bytes) : max_body_bytes_(max_body_bytes) {}

  void Feed(std::string_view bytes);
  std::optional<Frame> Next();

  // How many more bytes to feed, at the least, before there is a next frame.
  size_t missing() const;

 private:
  size_t max_body_bytes_;
  std::string buffer_;
  size_t start_ = 0;
};

using Nonce = std::array<uint64_t, 2>;

// Each message lists its fields in their order on the wire. An `id` is the puller's for one pull.

struct Greeting {
  static constexpr Type kType = Type::kGreeting;
  Nonce nonce = {};
  static auto Fields(auto& m) { return std::tie(m.nonce); }
};

struct Hello {
  static constexpr Type kType = Type::kHello;
  Nonce nonce = {};
  uint64_t proof = 0;
  uint8_t is_stream = 0;
  static auto Fields(auto& m) { return std::tie(m.nonce, m.proof, m.is_stream); }
};

struct Welcome {
  static constexpr Type kType = Type::kWelcome;
  uint64_t proof = 0;
  // Names the server's socket for processes of its own machine, or is zero.
  uint64_t local_socket = 0;
  static auto Fields(auto& m) { return std::tie(m.proof, m.local_socket); }
};

struct Failure {
  static constexpr Type kType = Type::kFailure;
  uint64_t id = 0;  // Zero for the whole connection.
  uint8_t code = 0;
  std::string message;
  static auto Fields(auto& m) { return std::tie(m.id, m.code, m.message); }

  static Failure Of(uint64_t id, const Status& status);
  // An error, and fit to print, whatever the peer sent.
  Status status() const;
};

struct PullRequest {
  static constexpr Type kType = Type::kPull;
  uint64_t id = 0;
  uint64_t uuid = 0;
  uint64_t timeout_ms = 0;  // Zero for none.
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

// The bytes that were fetched follow this frame bare.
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
  } else if constexpr (std::same_as<Message, Nonce>) {
    return std::tie(m[0], m[1]);
  } else {
    return Message::Fields(m);
  }
}

template <typename T>
concept List = requires(T list) { list.resize(0); };

template <typename T>
void Put(std::string& out, const T& value) {
  if constexpr (std::integral<T>) {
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
  if constexpr (std::integral<T>) {
    Take(in, sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
  } else if constexpr (List<T>) {
    // Nothing is allocated on the word of a count, only for bytes that are there.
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

// A whole frame.
template <typename Message>
std::string Encode(const Message& message) {
  std::string frame(kFrameHeaderBytes, '\0');
  internal::Put(frame, message);
  internal::WriteHeader(Message::kType, frame);
  return frame;
}

// Throws if `frame` is any other message. If it is a Failure, that is the error.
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
