#include "xla_plugin/file_guard/policy.h"

#include <dirent.h>
#include <fcntl.h>
#include <sodium/crypto_shorthash_siphash24.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <optional>
#include <utility>

#include "xla_plugin/file_guard/path.h"

namespace pocketpod::file_guard {
namespace {

// libc's functions take no context, so the guard's state has to be global.
std::atomic<int64_t> guarded_since = 0;
thread_local bool is_thread_lifted = false;

// Remembers whether a path is older than the run, where time stamps may not tell later. Without
// birth times, an old file looks new after a chmod. If a file server's clock is late, a new file
// looks old. It is a hash table without locks, so that it also works after a fork.
class Ages {
 public:
  std::optional<bool> IsOld(const Path& path) {
    const uint64_t key = KeyOf(path);
    const uint64_t entry = SlotOf(key);
    return (entry | 1) == key ? std::optional((entry & 1) != 0) : std::nullopt;
  }

  void Note(const Path& path, bool is_old) {
    const uint64_t key = KeyOf(path);
    SlotOf(key) = is_old ? key : key - 1;
  }

 private:
  // Returns an odd hash, whose last bit an entry replaces. Each run has hashes of its own.
  static uint64_t KeyOf(const Path& path) {
    const std::array<int64_t, 2> salt = {guarded_since, 0};
    uint64_t hash = 0;
    crypto_shorthash_siphash24(reinterpret_cast<unsigned char*>(&hash),
                               reinterpret_cast<const unsigned char*>(path.c_str()),
                               std::strlen(path.c_str()),
                               reinterpret_cast<const unsigned char*>(salt.data()));
    return hash | 1;
  }

  // Returns the key's slot, or else a free one. A crowded table gives up a new file's entry.
  std::atomic<uint64_t>& SlotOf(uint64_t key) {
    constexpr size_t kProbes = 16;
    const size_t first = (key >> 1) % (slots_.size() - kProbes);
    size_t spare = first;
    for (size_t i = first; i < first + kProbes; ++i) {
      const uint64_t entry = slots_[i];
      if (entry == 0 || (entry | 1) == key) return slots_[i];
      if ((entry & 1) == 0) spare = i;
    }
    return slots_[spare];
  }

  std::array<std::atomic<uint64_t>, size_t{1} << 18> slots_ = {};
};

constinit Ages ages;

bool IsOn() { return guarded_since != 0 && !is_thread_lifted; }

// The mode is zero if there is no such file.
struct statx Inspect(const Path& path) {
  struct statx facts = {};
  statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS | STATX_BTIME, &facts);
  return facts;
}

// Returns whether this is a regular file or a link from before the run.
bool WasThere(const Path& path, const struct statx& facts) {
  if (!S_ISREG(facts.stx_mode) && !S_ISLNK(facts.stx_mode)) return false;
  const auto is_early = [](const statx_timestamp& time) {
    return (time.tv_sec * 1'000'000'000) + time.tv_nsec <= guarded_since;
  };
  const bool has_birth_time = (facts.stx_mask & STATX_BTIME) != 0 && facts.stx_btime.tv_sec != 0;
  const bool looks_old = is_early(facts.stx_ctime) || (has_birth_time && is_early(facts.stx_btime));
  // A name that was noted as new may since have become a hard link to an old file.
  return (looks_old && facts.stx_nlink > 1) || ages.IsOld(path).value_or(looks_old);
}

bool IsAnyOf(const char* name, std::initializer_list<const char*> choices) {
  return std::ranges::any_of(choices, [&](const char* each) { return !std::strcmp(name, each); });
}

// JAX names an entry of its compilation cache as in "jit_step-<64 hexadecimal digits>-cache".
bool IsEntryOfJaxCache(const char* name) {
  constexpr size_t kDigits = 64;
  const char* const suffix = std::strrchr(name, '-');
  if (suffix == nullptr || static_cast<size_t>(suffix - name) <= kDigits) return false;
  const char* const digits = suffix - kDigits;
  return IsAnyOf(suffix, {"-cache", "-atime"}) && digits[-1] == '-' &&
         std::strspn(digits, "0123456789abcdef") == kDigits;
}

Path UsersCacheFolder() {
  // NOLINTBEGIN(concurrency-mt-unsafe): libc has no other way to read a variable.
  const char* const named = std::getenv("XDG_CACHE_HOME");
  const char* const home = std::getenv("HOME");
  // NOLINTEND(concurrency-mt-unsafe)
  if (named != nullptr && named[0] != '\0') return {AT_FDCWD, named, /*follows_link=*/true};
  Path folder(AT_FDCWD, home == nullptr ? "/" : home, /*follows_link=*/true);
  folder.Push(".cache");
  return {AT_FDCWD, folder.c_str(), /*follows_link=*/true};
}

bool HasCacheTag(Path& folder) {
  if (!folder.Push("CACHEDIR.TAG")) return false;
  const bool exists = access(folder.c_str(), F_OK) == 0;
  folder.Pop();
  return exists;
}

bool IsCached(Path path) {
  if (IsEntryOfJaxCache(path.basename()) || IsAnyOf(path.basename(), {".lockfile"})) return true;
  const Path users = UsersCacheFolder();
  const Path here(AT_FDCWD, ".", /*follows_link=*/true);
  // A project may itself lie within a cache, so the search ends at the folders that hold it.
  for (path.Pop(); !path.empty() && !path.Contains(here); path.Pop()) {
    if (IsAnyOf(path.basename(), {"__pycache__", ".hypothesis"}) ||
        IsAnyOf(path.c_str(), {users.c_str()}) || HasCacheTag(path)) {
      return true;
    }
  }
  return false;
}

bool IsGuarded(const Path& path, const struct statx& facts) {
  return WasThere(path, facts) && !IsCached(path);
}

// Returns whether a shell has emptied the file for our output, so that /dev/stdout can be opened.
bool IsOurOutput(const struct statx& facts) {
  return std::ranges::any_of(std::array{STDOUT_FILENO, STDERR_FILENO}, [&](int descriptor) {
    struct statx output = {};
    return statx(descriptor, "", AT_EMPTY_PATH, STATX_INO, &output) == 0 &&
           output.stx_ino == facts.stx_ino && output.stx_dev_major == facts.stx_dev_major &&
           output.stx_dev_minor == facts.stx_dev_minor &&
           (fcntl(descriptor, F_GETFL) & O_APPEND) == 0;
  });
}

// Returns whether `path` is a guarded file or a folder that holds one. It then names that file.
bool FindGuarded(Path& path) {
  const struct statx facts = Inspect(path);
  if (!S_ISDIR(facts.stx_mode)) return IsGuarded(path, facts);
  DIR* const folder = opendir(path.c_str());
  if (folder == nullptr) return false;
  bool is_found = false;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  for (const dirent* entry = nullptr; !is_found && (entry = readdir(folder)) != nullptr;) {
    if (IsAnyOf(entry->d_name, {".", ".."}) || !path.Push(entry->d_name)) continue;
    is_found = FindGuarded(path);
    if (!is_found) path.Pop();
  }
  closedir(folder);
  return is_found;
}

bool Refuse(const char* verb, const Path& path, Refusal& refusal) {
  std::snprintf(refusal.reason.data(), refusal.reason.size(),
                "A dry run does not %s a file that was there before it. Give the run a folder of "
                "its own, or allow that with --dry-overwrite (POCKETPOD_DRY_OVERWRITE=1). The "
                "file is",
                verb);
  std::snprintf(refusal.file.data(), refusal.file.size(), "%s", path.c_str());
  return true;
}

}  // namespace

void PocketpodGuardSince(int64_t nanoseconds) { guarded_since = nanoseconds; }

bool PocketpodLiftGuard(bool is_lifted) {
  std::swap(is_lifted, is_thread_lifted);
  return is_lifted;
}

bool PocketpodRefusesOpen(int folder, const char* name, int flags, Refusal* refusal) {
  if ((flags & (O_WRONLY | O_RDWR | O_TRUNC)) == 0 || name == nullptr || !IsOn()) return false;
  const Path path(folder, name, /*follows_link=*/true);
  const struct statx facts = Inspect(path);
  if (facts.stx_mode != 0 && !S_ISREG(facts.stx_mode)) return false;
  const bool is_exclusive = (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL);
  if (is_exclusive || (flags & (O_APPEND | O_TRUNC)) == O_APPEND) {
    ages.Note(path, WasThere(path, facts));
    return false;
  }
  // An empty file, such as a lock, has nothing to lose.
  if (facts.stx_size > 0 && IsGuarded(path, facts) && !IsOurOutput(facts)) {
    return Refuse("overwrite", path, *refusal);
  }
  ages.Note(path, /*is_old=*/false);
  return false;
}

bool PocketpodRefusesRemoval(int folder, const char* name, const char* verb, Refusal* refusal) {
  if (name == nullptr || !IsOn()) return false;
  Path path(folder, name, /*follows_link=*/false);
  if (FindGuarded(path)) return Refuse(verb, path, *refusal);
  ages.Note(path, /*is_old=*/false);  // Whatever has this name next, the run has put it there.
  return false;
}

}  // namespace pocketpod::file_guard
