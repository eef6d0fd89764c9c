// What dry mode has in place of the values that it neither stores nor computes.

#ifndef XLA_PLUGIN_RUNTIME_UNCOMPUTED_H_
#define XLA_PLUGIN_RUNTIME_UNCOMPUTED_H_

#include <array>
#include <cstddef>

#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// Every element of an uncomputed array lies here, so an upload from here is uncomputed again.
alignas(16) inline constexpr std::array<std::byte, 16> kUncomputedElement = {};

class Uncomputed : public Contents {
 public:
  Uncomputed(Engine& engine, size_t rank) : Contents(kUncomputed), engine_(engine), rank_(rank) {}

  View Map(int /*piece*/) const override {
    engine_.AllowUncomputedRead();
    return {{kUncomputedElement.data(), Strides(rank_, 0)}, nullptr, /*in_place=*/false};
  }

 private:
  Engine& engine_;
  size_t rank_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_UNCOMPUTED_H_
