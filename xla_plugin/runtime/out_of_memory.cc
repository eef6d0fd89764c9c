#include "xla_plugin/runtime/out_of_memory.h"

#include "xla_plugin/base/status.h"
#include "xla_plugin/runtime/runtime.h"

namespace pocketpod {

void Refuse(const OutOfMemoryInfo& info) {
  Memory& memory = info.memory;
  const int64_t needed = memory.account().array_bytes() + info.wanted;
  std::string message = StrCat("With ", info.what, ", device ", memory.device_id(), " would hold ",
                               FormatBytes(needed), ", and it has ",
                               FormatBytes(memory.account().limit().value_or(0)), ".");
  Catch([&] { message = memory.runtime().engine().Explain(info); });
  throw Error(Code::kResourceExhausted, message);
}

void RequireRoom(Memory& memory, const Shape& shape) {
  if (!memory.account().HasRoom(shape.bytes_on_chip())) {
    Refuse({.memory = memory,
            .what = shape.ToString(),
            .wanted = shape.bytes_on_chip(),
            .shape = &shape});
  }
}

}  // namespace pocketpod
