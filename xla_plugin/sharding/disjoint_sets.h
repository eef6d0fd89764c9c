#ifndef XLA_PLUGIN_SHARDING_DISJOINT_SETS_H_
#define XLA_PLUGIN_SHARDING_DISJOINT_SETS_H_

#include <algorithm>
#include <map>
#include <numeric>
#include <type_traits>
#include <vector>

namespace pocketpod::sharding {

// A union-find over the numbers below `size`. Each set is represented by its lowest number.
class DisjointSets {
 public:
  explicit DisjointSets(size_t size) : parents_(size) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  int Lowest(int item) {
    while (parents_[item] != item) item = parents_[item] = parents_[parents_[item]];
    return item;
  }

  // Joins the sets of all numbers for which `key` returns the same value.
  template <typename Key>
  void JoinBy(const Key& key) {
    std::map<std::invoke_result_t<Key, int>, int> first;
    for (int item = 0; item < std::ssize(parents_); ++item) {
      const int a = Lowest(first.try_emplace(key(item), item).first->second);
      const int b = Lowest(item);
      parents_[std::max(a, b)] = std::min(a, b);
    }
  }

 private:
  std::vector<int> parents_;
};

}  // namespace pocketpod::sharding

#endif  // XLA_PLUGIN_SHARDING_DISJOINT_SETS_H_
