#ifndef XLA_PLUGIN_KERNELS_VIEW_H_
#define XLA_PLUGIN_KERNELS_VIEW_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace pocketpod::kernels {

// The indices that a window takes along one dimension of its parent.
struct Range {
  int64_t extent;
  int64_t start;
  int64_t size;
  int64_t step = 1;
  // How far an access may reach past the extent and still be in bounds, as into a tile's padding.
  int64_t padding = 0;
};

// A slice of a dense array, with its dimensions reordered. The result is again a dense array, which
// the next window may read with any other shape. So windows also express reshapes and bitcasts.
struct Window {
  int64_t element_bits;
  std::vector<Range> ranges;
  // For each dimension of the result, its place in `ranges`.
  std::vector<int64_t> order;
};

// What a Pallas reference points at: a chain of windows onto a buffer. It has at least one.
struct View {
  int64_t buffer;
  std::vector<Window> windows;
};

// Returns the number of bits in the view. It saturates, since sizes may be garbage.
int64_t SizeInBits(const View& view);

// Returns a text such as "[12:20, 0:128] of the shape (16, 128)" if the view is out of bounds.
std::optional<std::string> FindOutOfBounds(const View& view);

// This offset stands for bits that lie outside of the buffer, or of a window on the way to it.
inline constexpr int64_t kOutside = -1;

// Calls `visit` with the offset and the length in bits of each contiguous run, in the view's order.
void ForEachRun(const View& view, const std::function<void(int64_t, int64_t)>& visit);

// The set of a buffer's bits that a view covers.
class Footprint {
 public:
  explicit Footprint(const View& view);

  bool Overlaps(const Footprint& other) const;

 private:
  // Half-open intervals, in ascending order.
  std::vector<std::pair<int64_t, int64_t>> intervals_;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_VIEW_H_
