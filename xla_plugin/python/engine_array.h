#ifndef XLA_PLUGIN_PYTHON_ENGINE_ARRAY_H_
#define XLA_PLUGIN_PYTHON_ENGINE_ARRAY_H_

#include <pybind11/pybind11.h>

#include <memory>
#include <mutex>

#include "xla_plugin/python/interpreter.h"
#include "xla_plugin/runtime/engine.h"

namespace pocketpod::python {

// An XLA:CPU array. It has a shard on each device or, for a folded program, is whole on one.
class EngineArray : public Contents {
 public:
  // `read` is the Runner's method, and `bytes` is the array's size. If the array was imported,
  // `borrowed` is the plugin memory that it reads in place.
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
  // Views of many tiles share one call into Python. A strong reference would rule out donation.
  mutable std::weak_ptr<const View> whole_;
  mutable std::mutex mutex_;
};

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_ENGINE_ARRAY_H_
