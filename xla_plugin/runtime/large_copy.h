#ifndef XLA_PLUGIN_RUNTIME_LARGE_COPY_H_
#define XLA_PLUGIN_RUNTIME_LARGE_COPY_H_

#include <cstddef>

namespace pocketpod {

// From this size on, LargeCopy is faster than memcpy.
inline constexpr size_t kLargeCopyBytes = size_t{16} << 20;

// Copies like memcpy, but a huge page at a time and on several cores. The destination is usually
// fresh memory, so the cores also share the kernel's work of clearing it.
void LargeCopy(std::byte* to, const std::byte* from, size_t bytes);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_LARGE_COPY_H_
