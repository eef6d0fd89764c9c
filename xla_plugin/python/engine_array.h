#ifndef XLA_PLUGIN_PYTHON_ENGINE_ARRAY_H_
#define XLA_PLUGIN_PYTHON_ENGINE_ARRAY_H_

#include <pybind11/pybind11.h>

#include <memory>
#include <mutex>

#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/runtime/engine.h"

namespace pocketpod::python {

// An array of XLA:CPU's: a piece on each of its devices, or for a folded program the whole on one.
class EngineArray : public Contents {
 public:
  // `read` is the Runner's, and `bytes` is how much memory the array takes. An import has that
  // memory on `loan` from the plugin.
  EngineArray(std::shared_ptr<const Ref> read, py::object array, ArraySpec spec, int64_t bytes,
              std::weak_ptr<const void> borrowed = {});
  ~EngineArray() override;

  py::handle array() const { return *array_; }

  View Map(int shard_index) const override;

 private:
  View Read(int shard_index) const;
  std::shared_ptr<const View> ReadWhole() const;

  std::shared_ptr<const Ref> read_;
  Ref array_;
  ArraySpec spec_;
  int64_t bytes_;
  std::weak_ptr<const void> borrowed_;
  // Views of many tiles need only one call into Python. Holding it would rule out donation.
  mutable std::weak_ptr<const View> whole_;
  mutable std::mutex mutex_;
};

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_ENGINE_ARRAY_H_
