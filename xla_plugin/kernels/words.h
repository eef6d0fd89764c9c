#ifndef XLA_PLUGIN_KERNELS_WORDS_H_
#define XLA_PLUGIN_KERNELS_WORDS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "xla_plugin/base/status.h"
#include "xla_plugin/kernels/view.h"

namespace pocketpod::kernels {

// Reads the arguments of a call from its words. A list comes after its length, and something
// optional after a flag. The elements of a braced list are evaluated in order, so one may hold
// several reads.
class Words {
 public:
  explicit Words(std::span<const int64_t> words) : rest_(words) {}

  int64_t Number() { return Take(1)[0]; }
  bool Flag() { return Number() != 0; }

  std::vector<int64_t> List() {
    const auto numbers = Take(Number());
    return {numbers.begin(), numbers.end()};
  }

  View Reference() {
    View view{.buffer = Number(), .windows = {}};
    for (int64_t windows = Number(); windows > 0; --windows) {
      Window window{.element_bits = Number(), .ranges = {}, .order = List()};
      for (const int64_t dimension : window.order) {
        window.ranges.push_back({Number(), Number(), Number(), Number(), Number()});
        Require(window.ranges.back().step > 0 && 0 <= dimension &&
                dimension < std::ssize(window.order));
      }
      Require(window.element_bits > 0);
      view.windows.push_back(std::move(window));
    }
    Require(!view.windows.empty());
    return view;
  }

  template <typename T>
  std::optional<T> Maybe(T (Words::*read)()) {
    return Flag() ? std::optional((this->*read)()) : std::nullopt;
  }

 private:
  static void Require(bool is_sound) {
    if (!is_sound) throw Error(Code::kInternal, "The program has a malformed call.");
  }

  std::span<const int64_t> Take(int64_t count) {
    Require(0 <= count && count <= std::ssize(rest_));
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }

  std::span<const int64_t> rest_;
};

}  // namespace pocketpod::kernels

#endif  // XLA_PLUGIN_KERNELS_WORDS_H_
