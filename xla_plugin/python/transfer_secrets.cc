#include "xla_plugin/python/transfer_secrets.h"

#include <string>
#include <string_view>

#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/transfer/crypto.h"
#include "xla_plugin/transfer/secret.h"

namespace pocketpod::python {
namespace {

using transfer::AsBytes;
using transfer::KeyPair;
using transfer::Secret;

template <typename Array>
Array FromBytes(std::string_view bytes, std::string_view what) {
  Array array = {};
  if (bytes.size() != array.size()) {
    throw Error(Code::kInvalidArgument, what, " has ", array.size(), " bytes, not ", bytes.size(),
                ".");
  }
  bytes.copy(reinterpret_cast<char*>(array.data()), array.size());
  return array;
}

py::bytes KeyFor(const Secret& secret, const std::string& salt_bytes) {
  const auto salt = FromBytes<transfer::Salt>(salt_bytes, "A salt");
  transfer::Key key = {};
  Status status;
  Interpreter::WithoutGil([&] { status = Catch([&] { key = secret.KeyFor(salt); }); });
  ThrowIfError(status);
  return AsBytes(key);
}

py::bytes Seal(const std::string& message, const std::string& receiver) {
  return KeyPair::Seal(message, FromBytes<transfer::PublicKey>(receiver, "A public key"));
}

}  // namespace

void AddSecretClasses(py::module_& module) {
  py::class_<Secret>(module, "Secret")
      .def_static("random", &Secret::Random)
      .def_static("typed", &Secret::Typed)
      .def("key_for", KeyFor);
  py::class_<KeyPair>(module, "KeyPair")
      .def(py::init())
      .def_property_readonly(
          "public_key", [](const KeyPair& pair) { return py::bytes(AsBytes(pair.public_key())); })
      .def_static("seal", Seal)
      .def("unseal", [](const KeyPair& pair, const std::string& sealed) {
        return py::bytes(pair.Unseal(sealed));
      });
}

}  // namespace pocketpod::python
