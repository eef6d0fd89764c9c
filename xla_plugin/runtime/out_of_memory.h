// Raises out-of-memory errors for what a device of the real pod would have no room for.

#ifndef XLA_PLUGIN_RUNTIME_OUT_OF_MEMORY_H_
#define XLA_PLUGIN_RUNTIME_OUT_OF_MEMORY_H_

#include <cstdint>
#include <string>
#include <vector>

#include "xla_plugin/runtime/memory.h"
#include "xla_plugin/runtime/shape.h"

namespace pocketpod {

class Buffer;
class CompiledProgram;

struct OutOfMemoryInfo {
  Memory& memory;
  // The program's name, or the array's shape.
  std::string what;
  // The bytes needed on top of the arrays that the memory already holds.
  int64_t wanted = 0;
  // One of these is set: the array or the program that does not fit.
  const Shape* shape = nullptr;
  const CompiledProgram* program = nullptr;
  std::vector<const Buffer*> arguments = {};  // The program's arguments on this device.
};

// Throws RESOURCE_EXHAUSTED, with the engine's explanation if it gives one.
[[noreturn]] void Refuse(const OutOfMemoryInfo& info);

// Throws unless `memory` has room for one more array.
void RequireRoom(Memory& memory, const Shape& shape);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_OUT_OF_MEMORY_H_
