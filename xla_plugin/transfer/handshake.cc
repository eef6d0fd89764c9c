#include "xla_plugin/transfer/handshake.h"

#include <unistd.h>

#include <string>
#include <string_view>
#include <utility>

namespace pocketpod::transfer {
namespace {

// Derives the proofs and the keys of one connection. Each depends on the secret, on the key
// exchange, and on every byte of the handshake so far except the proofs themselves.
class KeySchedule {
 public:
  KeySchedule(const Key& key, const Key& exchanged, const Greeting& greeting)
      : key_(key), transcript_(std::string(AsBytes(exchanged)) + Encode(greeting)) {}

  // Adds a Hello or a Welcome to the transcript, and returns the proof that belongs in it.
  Key Prove(auto message) {
    message.proof = {};
    transcript_ += Encode(message);
    return Derive("proof");
  }

  Authenticator ClientFrames() const { return Authenticator(Derive("client")); }
  Authenticator ServerFrames() const { return Authenticator(Derive("server")); }

 private:
  Key Derive(std::string_view label) const {
    return KeyedHash(AsBytes(key_), StrCat(transcript_, label));
  }

  Key key_;
  std::string transcript_;
};

Error WrongProof() {
  return Error(Code::kUnauthenticated,
               "The two sides do not have the same secret, or the handshake was altered on its "
               "way. Connect to all of the server's address(), which carries the secret. For a "
               "fixed host:port, give both sides the same secret= or POCKETPOD_TRANSFER_SECRET.");
}

// An abstract Unix socket has no permissions: any user may dial it, or take a name that is free.
void CheckUser(const Socket& socket) {
  if (!socket.is_local()) return;
  if (const uid_t theirs = socket.peer_user(); theirs != geteuid()) {
    throw Error(Code::kPermissionDenied, "The Unix socket is only for processes of one user, and ",
                "its ends belong to the users ", geteuid(), " and ", theirs, ". Use TCP.");
  }
}

}  // namespace

Handshake ServerHandshake(std::shared_ptr<const Socket> socket, const ServerKey& own,
                          uint64_t local_socket, const CancellationCheck& check_cancelled) {
  try {
    CheckUser(*socket);
    const KeyPair pair;
    const Greeting greeting = {own.salt, pair.public_key()};
    socket->Write(Encode(greeting), check_cancelled);

    // The client proves itself first, so a stranger gets nothing to test guesses against.
    const auto hello = Decode<Hello>(ReadFrame(*socket, nullptr, check_cancelled));
    KeySchedule keys(own.key, pair.Exchange(KeyPair::Role::kServer, hello.public_key), greeting);
    if (!AreEqual(hello.proof, keys.Prove(hello))) throw WrongProof();

    Welcome welcome = {.local_socket = local_socket};
    welcome.proof = keys.Prove(welcome);
    socket->Write(Encode(welcome), check_cancelled);
    return {{socket, keys.ServerFrames(), keys.ClientFrames()}, hello.is_stream != 0, local_socket};
  } catch (const Error& error) {
    RejectConnection(*socket, {error.code(), error.what()});
    throw;
  }
}

void RejectConnection(const Socket& socket, const Status& error) {
  Catch([&] { socket.TryWrite(Encode(Failure::Of(0, error))); });
}

Handshake ClientHandshake(Socket socket, const std::function<Key(const Salt&)>& key_for,
                          bool is_stream, const CancellationCheck& check_cancelled) {
  CheckUser(socket);
  const KeyPair pair;
  const auto greeting = Decode<Greeting>(ReadFrame(socket, nullptr, check_cancelled));
  const Key exchanged = pair.Exchange(KeyPair::Role::kClient, greeting.public_key);
  KeySchedule keys(key_for(greeting.salt), exchanged, greeting);

  Hello hello = {.public_key = pair.public_key(), .is_stream = is_stream};
  hello.proof = keys.Prove(hello);
  socket.Write(Encode(hello), check_cancelled);

  const auto welcome = Decode<Welcome>(ReadFrame(socket, nullptr, check_cancelled));
  if (!AreEqual(welcome.proof, keys.Prove(welcome))) throw WrongProof();
  return {{std::make_shared<Socket>(std::move(socket)), keys.ClientFrames(), keys.ServerFrames()},
          is_stream,
          welcome.local_socket};
}

}  // namespace pocketpod::transfer
