#include "xla_plugin/runtime/shortage.h"

#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/runtime.h"

namespace pocketpod {

void Refuse(const OutOfMemoryInfo& out_of_memory) {
  Memory& memory = out_of_memory.memory;
  const int64_t needed = memory.ledger().array_bytes() + out_of_memory.wanted;
  std::string message = StrCat("With ", out_of_memory.what, ", device ", memory.device_id(),
                               " would hold ", FormatBytes(needed), ", and it has ",
                               FormatBytes(memory.ledger().limit().value_or(0)), ".");
  Catch([&] { message = memory.runtime().engine().Explain(out_of_memory); });
  throw Error(Code::kResourceExhausted, message);
}

void RequireRoom(Memory& memory, const Shape& shape) {
  if (!memory.ledger().HasRoom(shape.bytes_on_chip())) {
    Refuse({.memory = memory,
            .what = shape.ToString(),
            .wanted = shape.bytes_on_chip(),
            .shape = &shape});
  }
}

}  // namespace pocketpod
