#ifndef XLA_PLUGIN_HOSTS_CHATTER_H_
#define XLA_PLUGIN_HOSTS_CHATTER_H_

#include <ostream>

namespace pocketpod::hosts {

// The Gloo in some jaxlibs prints a line to std::cout for each device in each group that it
// connects. From now on `stream` drops those lines, and passes on all else.
void DropGlooChatter(std::ostream& stream);

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_CHATTER_H_
