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

// The position of an op in the module.
struct Place {
  int function = 0;
  // The innermost shard_map around the op within that function.
  int region = kNoRegion;
};

// An op that puts a value into a group.
struct Member {
  int64_t group = 0;
  // Whether this is the older form's LIKE, which only asks for the same sharding. Its ids are
  // separate from those of other groups.
  bool is_hint = false;
  int value = 0;
  // The value that `value` is a copy of, or else `value` itself.
  int origin = 0;
  std::vector<int64_t> dims;
  // If the value stands for some dimensions of an array, `array` is that array's origin. Otherwise
  // it is the value's own origin. `bytes` is the size of `array`.
  int array = 0;
  int64_t bytes = 0;
  Place place;
  bool is_region_argument = false;
  // In the older form, whether the op's result is main's only result and has a sharding to keep.
  bool is_only_result = false;
  // The sharding that the program asks for, or empty if it asks for none. Each dimension has kOpen,
  // or a number that stands for the way in which it is split.
  std::vector<int> pin;

  // Returns whether the compiler may crash on this member.
  bool is_hazard() const { return is_region_argument || is_only_result; }
};

struct Call {
  Place place;
  int callee = 0;
};

struct Module {
  // Members and calls are in the program's order.
  std::vector<Member> members;
  std::vector<Call> calls;

  // These return text for messages, which is costly and seldom needed. Each takes an index above.
  std::function<std::string(int)> member_source;  // "train.py:41"
  std::function<std::string(int)> call_source;
  std::function<std::string(int)> pin_text;  // "P('x', None) at train.py:40"
};

struct Warning {
  std::string message;
  // The member to whose source line the warning is attributed.
  int member = 0;
};

}  // namespace pocketpod::sharding

#endif  // XLA_PLUGIN_SHARDING_MODULE_H_
