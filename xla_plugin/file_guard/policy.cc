#include "xla_plugin/file_guard/policy.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <string_view>
#include <tuple>
#include <utility>

#include "xla_plugin/file_guard/caches.h"
#include "xla_plugin/file_guard/path.h"
#include "xla_plugin/file_guard/run.h"

namespace pocketpod::file_guard {
namespace {

// libc's functions take no context, so the guard's state has to be global.
std::atomic<Run*> guarded_run = nullptr;
thread_local bool is_thread_lifted = false;

Run* CurrentRun() { return is_thread_lifted ? nullptr : guarded_run.load(); }

using Statx = struct statx;

// The result of statx for a file. The mode and the size are zero if the file does not exist.
class FileStat : public Statx {
 public:
  explicit FileStat(const Path& path) : FileStat(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW) {}
  explicit FileStat(int descriptor) : FileStat(descriptor, "", AT_EMPTY_PATH) {}

  // Returns bytes that are the same for all names of a file.
  std::string_view inode() const {
    return {reinterpret_cast<const char*>(inode_.data()), sizeof(inode_)};
  }

 private:
  FileStat(int folder, const char* name, int flags) : Statx() {
    ::statx(folder, name, flags, STATX_BASIC_STATS | STATX_BTIME, this);
    inode_ = {stx_dev_major, stx_dev_minor, stx_ino};
  }

  std::array<uint64_t, 3> inode_ = {};
};

// Returns whether this is a regular file or a link from before the run, under whichever name.
bool IsOld(const Run& run, const Path& path, const FileStat& info) {
  const auto is_early = [&](const statx_timestamp& time) {
    return time.tv_sec != 0 && (time.tv_sec * 1'000'000'000) + time.tv_nsec <= run.start;
  };
  const bool has_birth_time = (info.stx_mask & STATX_BTIME) != 0;
  return (S_ISREG(info.stx_mode) || S_ISLNK(info.stx_mode)) &&
         (is_early(info.stx_ctime) || (has_birth_time && is_early(info.stx_btime)) ||
          run.old_files.Contains(info.inode()) || run.old_files.Contains(path.c_str()));
}

// Returns whether a shell has emptied the file for our output, so that /dev/stdout can be opened.
bool IsOurOutput(const FileStat& info) {
  return std::ranges::any_of(std::array{STDOUT_FILENO, STDERR_FILENO}, [&](int descriptor) {
    return FileStat(descriptor).inode() == info.inode() &&
           (fcntl(descriptor, F_GETFL) & O_APPEND) == 0;
  });
}

// Returns whether overwriting the file must be refused. An empty one has nothing to lose.
bool HasGuardedBytes(const Run& run, const Path& path, const FileStat& info) {
  // A name that the run has made may be a hard link to an old file.
  const bool is_ours = info.stx_nlink == 1 && run.new_names.Contains(path.c_str());
  return info.stx_size > 0 && IsOld(run, path, info) && !is_ours && !IsOurOutput(info) &&
         !IsDisposable(path, run.starting_folder);
}

void NoteNewName(Run& run, const Path& path) {
  const std::string_view name = path.c_str();
  if (!run.journal.empty() && !run.new_names.Contains(name) &&
      !IsDisposable(path, run.starting_folder)) {
    const bool was_lifted = PocketpodLiftGuard(true);  // The call of open would come back here.
    if (const int journal = open(run.journal.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
        journal >= 0) {
      std::ignore = write(journal, path.c_str(), name.size() + 1);
      close(journal);
    }
    PocketpodLiftGuard(was_lifted);
  }
  run.new_names.Insert(name);
}

// Notes a free or empty name as the run's, and a guarded file as old. Returns true for the latter.
bool NoteAge(Run& run, const Path& path, const FileStat& info) {
  if (info.stx_size == 0) NoteNewName(run, path);
  if (!HasGuardedBytes(run, path, info)) return false;
  run.old_files.Insert(info.inode());
  run.old_files.Insert(path.c_str());
  return true;
}

// Returns whether `path` is a guarded file or a folder that holds one, and sets it to that file.
bool FindGuarded(const Run& run, Path& path) {
  if (const FileStat info(path); !S_ISDIR(info.stx_mode)) {
    return IsOld(run, path, info) && !run.new_names.Contains(path.c_str()) &&
           !IsDisposable(path, run.starting_folder);
  }
  DIR* const folder = opendir(path.c_str());
  if (folder == nullptr) return errno != ENOENT;  // What cannot be listed may hold anything.
  bool is_found = false;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  for (const dirent* entry = nullptr; !is_found && (entry = readdir(folder)) != nullptr;) {
    const std::string_view name = entry->d_name;
    if (name == "." || name == ".." || !path.Push(entry->d_name)) continue;
    is_found = FindGuarded(run, path);
    if (!is_found) path.Pop();
  }
  closedir(folder);
  return is_found;
}

bool Refuse(const char* verb, const Path& path, Refusal& refusal) {
  std::snprintf(
      refusal.reason.data(), refusal.reason.size(),
      "A dry run does not %s a file that was there before it. Give the run a folder of "
      "its own, or start it with --dry-overwrite (POCKETPOD_DRY_OVERWRITE=1). The file is",
      verb);
  std::snprintf(refusal.file.data(), refusal.file.size(), "%s", path.c_str());
  return true;
}

}  // namespace

int PocketpodStartGuard(int64_t start, int id) {
  Run* run = guarded_run;
  if (run == nullptr || run->start != start) guarded_run = run = Run::Join(start, id);
  return run == nullptr ? -1 : run->id;
}

// The memory stays attached, since another thread may be in the middle of a check.
void PocketpodStopGuard() { guarded_run = nullptr; }

void PocketpodKeepJournal(int folder, const char* name) {
  if (Run* const run = CurrentRun()) run->journal = Path(folder, name, Path::kFollowLink);
}

void PocketpodAdopt(int folder, const char* name) {
  if (Run* const run = CurrentRun()) NoteNewName(*run, Path(folder, name, Path::kKeepLink));
}

bool PocketpodLiftGuard(bool is_lifted) { return std::exchange(is_thread_lifted, is_lifted); }

bool PocketpodRefusesOpen(int folder, const char* name, int flags, Refusal* refusal) {
  Run* const run = CurrentRun();
  if (run == nullptr || (flags & (O_WRONLY | O_RDWR | O_TRUNC)) == 0) return false;
  const Path path(folder, name, Path::kFollowLink);
  const FileStat info(path);
  if (info.stx_mode != 0 && !S_ISREG(info.stx_mode)) return false;
  const bool is_exclusive = (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL);
  const bool keeps_bytes = is_exclusive || (flags & (O_APPEND | O_TRUNC)) == O_APPEND;
  const bool is_guarded = NoteAge(*run, path, info);
  return is_guarded && !keeps_bytes && Refuse("overwrite", path, *refusal);
}

bool PocketpodRefusesRemoval(int folder, const char* name, const char* verb, Refusal* refusal) {
  Run* const run = CurrentRun();
  if (run == nullptr) return false;
  Path path(folder, name, Path::kKeepLink);
  if (FindGuarded(*run, path)) return Refuse(verb, path, *refusal);
  NoteNewName(*run, path);  // Whatever has this name next, the run has put it there.
  return false;
}

void PocketpodNoteAge(int folder, const char* name) {
  if (Run* const run = CurrentRun()) {
    const Path path(folder, name, Path::kFollowLink);
    NoteAge(*run, path, FileStat(path));
  }
}

void PocketpodNoteLink(int old_folder, const char* old_name, int new_folder, const char* new_name) {
  Run* const run = CurrentRun();
  if (run == nullptr) return;
  const Path file(old_folder, old_name, Path::kFollowLink);
  const Path link(new_folder, new_name, Path::kKeepLink);
  if (FileStat(link).stx_mode != 0) return;  // The call is going to fail.
  run->new_names.Insert(link.c_str());
  if (NoteAge(*run, file, FileStat(file))) run->old_files.Insert(link.c_str());
}

}  // namespace pocketpod::file_guard
