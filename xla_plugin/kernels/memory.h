#ifndef XLA_PLUGIN_KERNELS_MEMORY_H_
#define XLA_PLUGIN_KERNELS_MEMORY_H_

#include <cstdint>
#include <span>
#include <vector>

#include "xla_plugin/kernels/view.h"

namespace pocketpod::kernels {

// The bits of one buffer. Those that were never written hold a poison, such as NaN.
class Memory {
 public:
  // `poison` is a pattern of 64 bits, which is repeated.
  Memory(int64_t bits, uint64_t poison);

  // Copies the view to the dense array `out`. What is out of bounds reads as poison.
  void Read(const View& view, std::span<uint8_t> out) const;
  std::vector<uint8_t> Read(const View& view) const;

  // Copies the dense array `in` to the view. What is out of bounds is dropped.
  void Write(const View& view, std::span<const uint8_t> in);

  void Poison();

  // The whole buffer, as a dense array.
  std::span<uint8_t> bytes();

 private:
  int64_t bits_;
  uint64_t poison_;
  std::vector<uint64_t> words_;
};

inline int64_t BytesFor(int64_t bits) { return (bits + 7) / 8; }

// These convert between a byte for each element, and elements of fewer than 8 bits side by side.
std::vector<uint8_t> Pack(std::span<const uint8_t> elements, int64_t element_bits);
void Unpack(std::span<const uint8_t> packed, int64_t element_bits, std::span<uint8_t> elements);

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_MEMORY_H_
