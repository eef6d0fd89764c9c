// The placeholder for the values that dry mode neither stores nor computes.

#ifndef XLA_PLUGIN_RUNTIME_UNCOMPUTED_H_
#define XLA_PLUGIN_RUNTIME_UNCOMPUTED_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// Losses, metrics and tokens are at most this size. An array above it counts as large, and so does
// each of its shards, however small.
inline constexpr int64_t kMaxSmallBytes = 64 << 10;

// Every element of an uncomputed array lies at one of these two addresses, so an upload from there
// is uncomputed again, and stays large if it was.
alignas(16) inline constexpr std::array<std::byte, 32> kUncomputedElements = {};
inline constexpr std::ptrdiff_t kLargeElementOffset = 16;

constexpr const std::byte* UncomputedElement(bool is_large) {
  return kUncomputedElements.data() + (is_large ? kLargeElementOffset : 0);
}

class Uncomputed : public Contents {
 public:
  Uncomputed(Engine& engine, size_t rank, bool is_large)
      : Contents(kUncomputed), engine_(engine), rank_(rank), is_large_(is_large) {}

  bool is_large() const { return is_large_; }

  void CheckRead(Reader reader) const override { engine_.AllowUncomputedRead(is_large_, reader); }

  View Map(int /*shard_index*/) const override {
    return {{UncomputedElement(is_large_), Strides(rank_, 0)}, nullptr, /*in_place=*/false};
  }

 private:
  Engine& engine_;
  size_t rank_;
  bool is_large_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_UNCOMPUTED_H_
