#include "xla_plugin/transfer/handshake.h"

#include <bit>
#include <random>
#include <string>

namespace pocketpod::transfer {
namespace {

Nonce NewNonce() { return {RandomNumber(), RandomNumber()}; }

// `side` keeps either proof from serving as the other.
uint64_t Proof(const Key& key, char side, const Nonce& server, const Nonce& client) {
  std::string bytes(1, side);
  internal::Put(bytes, server);
  internal::Put(bytes, client);
  return Sign(key, bytes);
}

Error WrongSecret() {
  return Error(Code::kUnauthenticated,
               "The two sides do not have the same secret. Connect to all of the server's "
               "address(), which carries it. For a fixed host:port, give both sides the same "
               "secret= or POCKETPOD_TRANSFER_SECRET.");
}

}  // namespace

uint64_t Sign(const Key& key, std::string_view bytes) {
  uint64_t a = key[0] ^ 0x736f6d6570736575;
  uint64_t b = key[1] ^ 0x646f72616e646f6d;
  uint64_t c = key[0] ^ 0x6c7967656e657261;
  uint64_t d = key[1] ^ 0x7465646279746573;
  const auto mix = [](uint64_t& sum, uint64_t& rotated, int bits) {
    sum += rotated;
    rotated = std::rotl(rotated, bits) ^ sum;
  };
  const auto rounds = [&](int count) {
    for (; count > 0; --count) {
      mix(a, b, 13);
      a = std::rotl(a, 32);
      mix(c, d, 16);
      mix(a, d, 21);
      mix(c, b, 17);
      c = std::rotl(c, 32);
    }
  };
  for (size_t at = 0; at <= bytes.size(); at += 8) {
    uint64_t word = 0;
    if (bytes.copy(reinterpret_cast<char*>(&word), 8, at) < 8) word |= bytes.size() << 56;
    d ^= word;
    rounds(2);
    a ^= word;
  }
  c ^= 0xff;
  rounds(4);
  return a ^ b ^ c ^ d;
}

uint64_t RandomNumber() {
  thread_local std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

Frame ReadFrame(const Socket& socket, const Patience& patience) {
  FrameParser parser(kSmallFrameBytes);
  while (true) {
    if (std::optional<Frame> frame = parser.Next()) return *std::move(frame);
    std::string bytes(parser.missing(), '\0');
    iovec part = {bytes.data(), bytes.size()};
    socket.Read({&part, 1}, patience);
    parser.Feed(bytes);
  }
}

bool Admit(const Socket& socket, const Key& key, uint64_t local_socket, const Patience& patience) {
  const Nonce nonce = NewNonce();
  socket.Write(Encode(Greeting{nonce}), patience);
  const auto hello = Decode<Hello>(ReadFrame(socket, patience));
  if (hello.proof != Proof(key, 'c', nonce, hello.nonce)) throw WrongSecret();
  socket.Write(Encode(Welcome{Proof(key, 's', nonce, hello.nonce), local_socket}), patience);
  return hello.is_stream != 0;
}

uint64_t Introduce(const Socket& socket, const Key& key, bool is_stream, const Patience& patience) {
  const Nonce theirs = Decode<Greeting>(ReadFrame(socket, patience)).nonce;
  const Nonce nonce = NewNonce();
  socket.Write(Encode(Hello{nonce, Proof(key, 'c', theirs, nonce), is_stream}), patience);
  const auto welcome = Decode<Welcome>(ReadFrame(socket, patience));
  if (welcome.proof != Proof(key, 's', theirs, nonce)) throw WrongSecret();
  return welcome.local_socket;
}

}  // namespace pocketpod::transfer
