#ifndef XLA_PLUGIN_TOPOLOGY_SPELLING_H_
#define XLA_PLUGIN_TOPOLOGY_SPELLING_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace pocketpod {

// Returns `text` in lower case, with x for a multiplication sign and without spaces or quotes. A
// space between two digits stays, so that "4 4" is not read as 44.
std::string Normalize(std::string_view text);

// Returns the Levenshtein distance.
size_t EditDistance(std::string_view a, std::string_view b);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_TOPOLOGY_SPELLING_H_
