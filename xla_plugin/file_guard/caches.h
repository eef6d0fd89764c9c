#ifndef XLA_PLUGIN_FILE_GUARD_CACHES_H_
#define XLA_PLUGIN_FILE_GUARD_CACHES_H_

#include "xla_plugin/file_guard/path.h"

namespace pocketpod::file_guard {

// Returns whether a file belongs to a cache or the like, whose owner can make it again. A project
// may itself lie within a cache, so a folder that holds `project` does not count as one.
bool IsDisposable(Path file, const Path& project);

}  // namespace pocketpod::file_guard

#endif  // XLA_PLUGIN_FILE_GUARD_CACHES_H_
