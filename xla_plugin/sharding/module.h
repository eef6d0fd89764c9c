// What the lowering of sharding groups needs to know about a module. Whoever reads the module
// numbers its values, functions and regions as it likes, but functions from zero, which is main.

#ifndef XLA_PLUGIN_SHARDING_MODULE_H_
#define XLA_PLUGIN_SHARDING_MODULE_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace pocketpod::sharding {

inline constexpr int kNoRegion = -1;
inline constexpr int kOpen = -1;

// Where an op is.
struct Place {
  int function = 0;
  // The innermost shard_map around it within that function.
  int region = kNoRegion;
};

// An op that puts a value into a group.
struct Member {
  int64_t group = 0;
  // The older form's LIKE, which only asks for the same sharding. It has ids of its own.
  bool is_hint = false;
  int value = 0;
  // The value that this one is a copy of, or itself.
  int origin = 0;
  std::vector<int64_t> dims;
  // The origin of the array that it has some dimensions of, or else its own, and that one's size.
  int array = 0;
  int64_t bytes = 0;
  Place place;
  bool is_region_argument = false;
  // For the older form, whether its result is all that main returns, with a sharding to keep.
  bool is_only_result = false;
  // For each dimension kOpen, or a number that stands for the way in which the program says to cut
  // it. Empty if the program says nothing.
  std::vector<int> pin;

  // Whether the compiler may crash on it.
  bool is_hazard() const { return is_region_argument || is_only_result; }
};

struct Call {
  Place place;
  int callee = 0;
};

struct Module {
  // In the program's order.
  std::vector<Member> members;
  std::vector<Call> calls;

  // Words for messages, which are costly and seldom needed. Each takes an index into the above.
  std::function<std::string(int)> member_source;  // "train.py:41"
  std::function<std::string(int)> call_source;
  std::function<std::string(int)> pin_text;  // "P('x', None) at train.py:40"
};

struct Warning {
  std::string message;
  // The one whose source line it belongs to.
  int member = 0;
};

}  // namespace pocketpod::sharding

#endif  // XLA_PLUGIN_SHARDING_MODULE_H_
