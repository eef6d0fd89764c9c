#include "xla_plugin/runtime/shortage.h"

#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/runtime.h"

namespace pocketpod {

void Refuse(const Shortage& shortage) {
  Memory& memory = shortage.memory;
  const int64_t needed = memory.ledger().array_bytes() + shortage.wanted;
  std::string message = StrCat("With ", shortage.what, ", device ", memory.device_id(),
                               " would hold ", FormatBytes(needed), ", and it has ",
                               FormatBytes(memory.ledger().limit().value_or(0)), ".");
  Catch([&] { message = memory.runtime().engine().Explain(shortage); });
  throw Error(Code::kResourceExhausted, message);
}

void RequireRoom(Memory& memory, const Shape& shape) {
  if (!memory.ledger().HasRoom(shape.bytes_on_chip())) {
    Refuse({.memory = memory, .what = shape.ToString(), .wanted = shape.bytes_on_chip()});
  }
}

}  // namespace pocketpod
