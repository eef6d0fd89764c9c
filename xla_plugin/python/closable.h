// Binds objects whose Close joins threads. Those may be waiting for the GIL, so it is released.

#ifndef XLA_PLUGIN_PYTHON_CLOSABLE_H_
#define XLA_PLUGIN_PYTHON_CLOSABLE_H_

#include <unistd.h>

#include <memory>
#include <utility>

#include "xla_plugin/python/interpreter.h"

namespace pocketpod::python {

// A forked child has none of the threads, so it leaks the object instead of destroying it.
template <typename Closable, typename... Arguments>
std::shared_ptr<Closable> MakeClosable(Arguments&&... arguments) {
  return {new Closable(std::forward<Arguments>(arguments)...),
          [pid = getpid()](Closable* closable) {
            if (getpid() == pid) Interpreter::WithoutGil([closable] { delete closable; });
          }};
}

template <typename Closable>
void Close(Closable& closable) {
  Interpreter::WithoutGil([&] { closable.Close(); });
}

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_CLOSABLE_H_
