#include "xla_plugin/file_guard/caches.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <span>

namespace pocketpod::file_guard {
namespace {

constexpr std::array kFolders = {"__pycache__", ".hypothesis"};
constexpr std::array kPaths = {
    // JAX's compilation cache and LMDB write to their locks even when they only read.
    "*/.lockfile", "*/lock.mdb", "*.mdb-lock",
    // Even `git status` rewrites the index, and scripts run that to record their version.
    "*/.git/index",
    // XLA's dumps have the same names in each run, and stale ones would mislead.
    "*/module_[0-9][0-9][0-9][0-9]*.jit_*", "*/module_[0-9][0-9][0-9][0-9]*.pocketpod_*"};

bool MatchesAny(const char* name, std::span<const char* const> patterns) {
  return std::ranges::any_of(patterns, [&](const char* each) { return !fnmatch(each, name, 0); });
}

// JAX names an entry of its compilation cache as in "jit_step-<64 hexadecimal digits>-cache".
bool IsEntryOfJaxCache(const char* name) {
  constexpr size_t kDigits = 64;
  const char* const suffix = std::strrchr(name, '-');
  if (suffix == nullptr || static_cast<size_t>(suffix - name) <= kDigits) return false;
  const char* const digits = suffix - kDigits;
  return MatchesAny(suffix, std::array{"-cache", "-atime"}) && digits[-1] == '-' &&
         std::strspn(digits, "0123456789abcdef") == kDigits;
}

Path UsersCacheFolder() {
  // NOLINTBEGIN(concurrency-mt-unsafe): libc has no other way to read a variable.
  const char* const named = std::getenv("XDG_CACHE_HOME");
  const char* const home = std::getenv("HOME");
  // NOLINTEND(concurrency-mt-unsafe)
  if (named != nullptr && named[0] != '\0') return {AT_FDCWD, named, Path::kFollowLink};
  Path folder(AT_FDCWD, home == nullptr ? "/" : home, Path::kFollowLink);
  folder.Push(".cache");
  return {AT_FDCWD, folder.c_str(), Path::kFollowLink};
}

bool HasCacheTag(Path& folder) {
  if (!folder.Push("CACHEDIR.TAG")) return false;
  const bool exists = access(folder.c_str(), F_OK) == 0;
  folder.Pop();
  return exists;
}

}  // namespace

bool IsDisposable(Path file, const Path& project) {
  if (MatchesAny(file.c_str(), kPaths) || IsEntryOfJaxCache(file.basename())) return true;
  const Path users = UsersCacheFolder();
  Path& folder = file;
  for (folder.Pop(); !folder.empty() && !folder.Contains(project); folder.Pop()) {
    if (MatchesAny(folder.basename(), kFolders) || !std::strcmp(folder.c_str(), users.c_str()) ||
        HasCacheTag(folder)) {
      return true;
    }
  }
  return false;
}

}  // namespace pocketpod::file_guard
