// The cryptographic primitives that the transport uses. All of them are libsodium's.

#ifndef XLA_PLUGIN_TRANSFER_CRYPTO_H_
#define XLA_PLUGIN_TRANSFER_CRYPTO_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace pocketpod::transfer {

using Key = std::array<uint8_t, 32>;
using PublicKey = std::array<uint8_t, 32>;
using Salt = std::array<uint8_t, 16>;

template <size_t size>
std::string_view AsBytes(const std::array<uint8_t, size>& array) {
  return {reinterpret_cast<const char*>(array.data()), size};
}

// Both functions draw from the system's random generator. RandomNumber never returns zero.
uint64_t RandomNumber();
Salt RandomSalt();

// Returns the BLAKE2b-256 of `message`, under a key of 16 to 64 bytes.
Key KeyedHash(std::string_view key, std::string_view message);

// Returns the Argon2id of `password`, which takes 64 MiB and about a tenth of a second.
Key Stretch(std::string_view password, const Salt& salt);

// Compares two keys in a time that does not depend on where they differ.
bool AreEqual(const Key& a, const Key& b);

// A fresh X25519 key pair.
class KeyPair {
 public:
  enum class Role : uint8_t { kClient, kServer };

  KeyPair();

  const PublicKey& public_key() const { return public_key_; }

  // Returns a key that only the owners of the two pairs can compute. They take different roles.
  // Throws if `theirs` is a key that would give the result away.
  Key Exchange(Role role, const PublicKey& theirs) const;

  // Seal encrypts a message so that only the pair with that public key can unseal it. Anybody can
  // seal one, so it proves nothing about its sender.
  static std::string Seal(std::string_view message, const PublicKey& receiver);
  std::string Unseal(std::string_view sealed) const;

 private:
  PublicKey public_key_ = {};
  Key private_key_ = {};
};

// Makes or checks the tags of one direction of one connection. A tag is valid only for its own
// bytes and at its own place in the sequence. The class is move-only: a copy would reuse a nonce.
class Authenticator {
 public:
  static constexpr size_t kTagBytes = 16;

  explicit Authenticator(const Key& key);
  Authenticator(Authenticator&&) = default;
  Authenticator& operator=(Authenticator&&) = default;

  // Appends `bytes` and their tag to `out`.
  void Append(std::string_view bytes, std::string& out);

  // Returns whether `tagged` is what the other end's next call of Append gave.
  [[nodiscard]] bool Verify(std::string_view tagged);

 private:
  using Tag = std::array<uint8_t, kTagBytes>;

  Tag NextTag(std::string_view bytes);

  Key key_;
  uint64_t counter_ = 0;
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_CRYPTO_H_
