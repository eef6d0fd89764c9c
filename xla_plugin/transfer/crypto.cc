#include "xla_plugin/transfer/crypto.h"

#include <sodium.h>

#include <cstring>

#include "xla_plugin/base/status.h"

namespace pocketpod::transfer {
namespace {

static_assert(sizeof(Key) == crypto_kx_SESSIONKEYBYTES);
static_assert(sizeof(Key) == crypto_aead_chacha20poly1305_ietf_KEYBYTES);
static_assert(sizeof(PublicKey) == crypto_kx_PUBLICKEYBYTES);
static_assert(sizeof(Salt) == crypto_pwhash_SALTBYTES);
static_assert(Authenticator::kTagBytes == crypto_aead_chacha20poly1305_ietf_ABYTES);

// This is libsodium's cost for interactive use. It is spelled out because the protocol fixes it.
constexpr uint64_t kStretchPasses = 2;
constexpr size_t kStretchBytes = size_t{64} << 20;

void Initialize() {
  static const bool is_ready = sodium_init() >= 0;
  if (!is_ready) throw Error(Code::kInternal, "libsodium could not be initialized.");
}

const uint8_t* Data(std::string_view bytes) {
  return reinterpret_cast<const uint8_t*>(bytes.data());
}

uint8_t* MutableData(std::string& bytes) { return reinterpret_cast<uint8_t*>(bytes.data()); }

Error WeakKey() {
  return Error(Code::kUnauthenticated, "The peer sent a public key that is not valid.");
}

}  // namespace

uint64_t RandomNumber() {
  Initialize();
  uint64_t number = 0;
  while (number == 0) randombytes_buf(&number, sizeof(number));
  return number;
}

Salt RandomSalt() {
  Initialize();
  Salt salt = {};
  randombytes_buf(salt.data(), salt.size());
  return salt;
}

Key KeyedHash(std::string_view key, std::string_view message) {
  Initialize();
  Key hash = {};
  if (crypto_generichash(hash.data(), hash.size(), Data(message), message.size(), Data(key),
                         key.size()) != 0) {
    throw Error(Code::kInternal, "BLAKE2b takes no key of ", key.size(), " bytes.");
  }
  return hash;
}

Key Stretch(std::string_view password, const Salt& salt) {
  Initialize();
  Key key = {};
  if (crypto_pwhash(key.data(), key.size(), password.data(), password.size(), salt.data(),
                    kStretchPasses, kStretchBytes, crypto_pwhash_ALG_ARGON2ID13) != 0) {
    throw Error(Code::kResourceExhausted, "This machine lacks the ", FormatBytes(kStretchBytes),
                " of memory that it takes to stretch a typed secret.");
  }
  return key;
}

bool AreEqual(const Key& a, const Key& b) { return crypto_verify_32(a.data(), b.data()) == 0; }

KeyPair::KeyPair() {
  Initialize();
  crypto_kx_keypair(public_key_.data(), private_key_.data());
}

Key KeyPair::Exchange(Role role, const PublicKey& theirs) const {
  // libsodium gives a key for each direction. Both sides take the one that the client receives by.
  Key shared = {};
  Key unused = {};
  const int result =
      role == Role::kClient
          ? crypto_kx_client_session_keys(shared.data(), unused.data(), public_key_.data(),
                                          private_key_.data(), theirs.data())
          : crypto_kx_server_session_keys(unused.data(), shared.data(), public_key_.data(),
                                          private_key_.data(), theirs.data());
  if (result != 0) throw WeakKey();
  return shared;
}

std::string KeyPair::Seal(std::string_view message, const PublicKey& receiver) {
  Initialize();
  std::string sealed(message.size() + crypto_box_SEALBYTES, '\0');
  if (crypto_box_seal(MutableData(sealed), Data(message), message.size(), receiver.data()) != 0) {
    throw WeakKey();
  }
  return sealed;
}

std::string KeyPair::Unseal(std::string_view sealed) const {
  if (sealed.size() >= crypto_box_SEALBYTES) {
    std::string message(sealed.size() - crypto_box_SEALBYTES, '\0');
    if (crypto_box_seal_open(MutableData(message), Data(sealed), sealed.size(), public_key_.data(),
                             private_key_.data()) == 0) {
      return message;
    }
  }
  throw Error(Code::kUnauthenticated, "A sealed message was altered, or is for another key.");
}

Authenticator::Authenticator(const Key& key) : key_(key) { Initialize(); }

void Authenticator::Append(std::string_view bytes, std::string& out) {
  out += bytes;
  out += AsBytes(NextTag(bytes));
}

bool Authenticator::Verify(std::string_view tagged) {
  if (tagged.size() < kTagBytes) return false;
  const size_t size = tagged.size() - kTagBytes;
  return crypto_verify_16(NextTag(tagged.substr(0, size)).data(), Data(tagged) + size) == 0;
}

Authenticator::Tag Authenticator::NextTag(std::string_view bytes) {
  std::array<uint8_t, crypto_aead_chacha20poly1305_ietf_NPUBBYTES> nonce = {};
  std::memcpy(nonce.data(), &counter_, sizeof(counter_));
  ++counter_;
  // The bytes are the associated data of an empty message, so nothing is encrypted.
  Tag tag = {};
  uint8_t empty = 0;
  crypto_aead_chacha20poly1305_ietf_encrypt_detached(&empty, tag.data(), nullptr, &empty, 0,
                                                     Data(bytes), bytes.size(), nullptr,
                                                     nonce.data(), key_.data());
  return tag;
}

}  // namespace pocketpod::transfer
