#include "xla_plugin/kernels/view.h"

#include <algorithm>
#include <ranges>
#include <span>

#include "xla_plugin/base/strings.h"

namespace pocketpod::kernels {
namespace {

// A dimension of a window. Its indices from `begin` up to `end` lie inside the parent.
struct Axis {
  int64_t size;
  int64_t stride;
  int64_t begin;
  int64_t end;
};

// A window as rows that are contiguous in its parent. All offsets and strides are in bits.
struct Rows {
  int64_t offset = 0;
  Axis row;
  // The dimensions that count the rows, the most minor first.
  std::vector<Axis> outer;
};

// Returns the number of the range's indices that are less than `bound`.
int64_t CountBelow(const Range& range, int64_t bound) {
  if (bound <= range.start) return 0;
  return std::min(range.size, (bound - range.start + range.step - 1) / range.step);
}

Rows ToRows(const Window& window) {
  const int64_t bits = window.element_bits;
  Rows rows{.row = {bits, 1, 0, bits}, .outer = {}};
  std::vector<Axis> axes(window.ranges.size());
  int64_t stride = bits;
  for (size_t i = axes.size(); i-- > 0;) {
    const Range& range = window.ranges[i];
    axes[i] = {range.size, stride * range.step, CountBelow(range, 0),
               CountBelow(range, range.extent)};
    // A start that is far out of bounds would overflow, and nothing is read from there.
    if (axes[i].begin < axes[i].end) rows.offset += range.start * stride;
    stride *= range.extent;
  }
  for (const int64_t i : std::views::reverse(window.order)) {
    const Axis& axis = axes[i];
    const int64_t length = rows.row.size;
    const bool is_whole = rows.row.begin == 0 && rows.row.end == length;
    if (rows.outer.empty() && is_whole && (axis.stride == length || axis.size == 1)) {
      rows.row = {axis.size * length, 1, axis.begin * length, axis.end * length};
    } else {
      rows.outer.push_back(axis);
    }
  }
  return rows;
}

// Follows the bits from `at` up to `end` of the chain's last window down to the buffer.
void Follow(std::span<const Rows> chain, int64_t at, int64_t end,
            const std::function<void(int64_t, int64_t)>& visit) {
  if (chain.empty()) {
    visit(at, end - at);
    return;
  }
  const auto& [first, row, outer] = chain.back();
  while (at < end) {
    const int64_t column = at % row.size;
    const int64_t stop = column < row.begin ? row.begin : column < row.end ? row.end : row.size;
    const int64_t length = std::min(end - at, stop - column);
    bool is_inside = row.begin <= column && column < row.end;
    int64_t offset = first + column;
    int64_t rest = at / row.size;
    for (const Axis& axis : outer) {
      const int64_t index = rest % axis.size;
      rest /= axis.size;
      is_inside &= axis.begin <= index && index < axis.end;
      offset += index * axis.stride;
    }
    if (is_inside) {
      Follow(chain.first(chain.size() - 1), offset, offset + length, visit);
    } else {
      visit(kOutside, length);
    }
    at += length;
  }
}

int64_t StopOf(const Range& range) { return range.start + (range.size - 1) * range.step + 1; }

bool IsInBounds(const Range& range) {
  const bool starts_inside = 0 <= range.start && range.start < range.extent;
  return range.size > 0 && starts_inside && StopOf(range) <= range.extent + range.padding;
}

}  // namespace

int64_t SizeInBits(const View& view) {
  constexpr int64_t kMost = int64_t{1} << 56;
  int64_t bits = view.windows.back().element_bits;
  for (const Range& range : view.windows.back().ranges) {
    if (range.size <= 0) return 0;
    bits = range.size > kMost / bits ? kMost : bits * range.size;
  }
  return bits;
}

std::optional<std::string> FindOutOfBounds(const View& view) {
  const bool is_empty = SizeInBits(view) == 0;  // An empty view may start anywhere.
  for (const Window& window : view.windows) {
    const auto is_fine = [&](const Range& r) { return is_empty ? r.size >= 0 : IsInBounds(r); };
    if (std::ranges::all_of(window.ranges, is_fine)) continue;
    std::vector<std::string> slices;
    std::vector<int64_t> shape;
    for (const Range& range : window.ranges) {
      slices.push_back(StrCat(range.start, ":", StopOf(range)));
      shape.push_back(range.extent);
    }
    return StrCat("[", StrJoin(slices, ", "), "] of the shape (", StrJoin(shape, ", "), ")");
  }
  return std::nullopt;
}

void ForEachRun(const View& view, const std::function<void(int64_t, int64_t)>& visit) {
  const int64_t bits = SizeInBits(view);
  if (bits == 0) return;
  std::vector<Rows> chain;
  chain.reserve(view.windows.size());
  for (const Window& window : view.windows) {
    chain.push_back(ToRows(window));
    if (chain.back().row.size <= 0 ||
        std::ranges::any_of(chain.back().outer, [](const Axis& axis) { return axis.size <= 0; })) {
      visit(kOutside, bits);
      return;
    }
  }
  Follow(chain, 0, bits, visit);
}

Footprint::Footprint(const View& view) {
  ForEachRun(view, [&](int64_t offset, int64_t length) {
    if (offset != kOutside) intervals_.emplace_back(offset, offset + length);
  });
  std::ranges::sort(intervals_);
}

bool Footprint::Overlaps(const Footprint& other) const {
  const auto& theirs = other.intervals_;
  if (intervals_.empty() || theirs.empty()) return false;
  if (intervals_.size() > theirs.size()) return other.Overlaps(*this);
  if (intervals_.back().second <= theirs.front().first) return false;
  if (theirs.back().second <= intervals_.front().first) return false;
  return std::ranges::any_of(intervals_, [&](const auto& ours) {
    const auto next = std::ranges::partition_point(
        theirs, [&](const auto& interval) { return interval.second <= ours.first; });
    return next != theirs.end() && next->first < ours.second;
  });
}

}  // namespace pocketpod::kernels
