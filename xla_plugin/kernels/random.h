#ifndef XLA_PLUGIN_KERNELS_RANDOM_H_
#define XLA_PLUGIN_KERNELS_RANDOM_H_

#include <cstdint>
#include <span>

namespace pocketpod::kernels {

// Stands in for a core's random number generator, whose algorithm is not public. This is Steele,
// Lea and Flood's SplitMix64. Kernels seed it again for each tile, which the standard library's
// Mersenne twister would make slow.
class Generator {
 public:
  void Seed(std::span<const int64_t> seeds) {
    state_ = 0;
    for (const int64_t seed : seeds) state_ = Mix() ^ static_cast<uint32_t>(seed);
    state_ = Mix();
  }

  uint32_t Next() { return Mix() >> 32; }

 private:
  uint64_t Mix() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  uint64_t state_ = 0;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_RANDOM_H_
