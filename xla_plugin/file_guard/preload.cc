// Under LD_PRELOAD, these take the place of libc's functions that can lose a file. So the guard
// also holds in native libraries, such as HDF5 and TensorStore, and in programs that a script
// starts.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "xla_plugin/file_guard/policy.h"

namespace pocketpod::file_guard {
namespace {

// A program is guarded if the process that started it was. See pocketpod/file_guard/__init__.py.
[[gnu::constructor]] void Inherit() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): libc has no other way to read a variable.
  if (const char* const run = std::getenv("_POCKETPOD_DRY_RUN")) {
    char* id = nullptr;
    const int64_t start = std::strtoll(run, &id, 10);
    PocketpodStartGuard(start, static_cast<int>(std::strtol(id, nullptr, 10)));
  }
}

// Returns whether the policy allows a call. The program would only see EPERM, and may not report
// that, so the cause goes to standard error.
template <typename How>
bool Allows(bool (*refuses)(int, const char*, How, Refusal*), int folder, const char* name,
            How how) {
  const int before = errno;
  Refusal refusal;
  const bool is_refused = refuses(folder, name, how, &refusal);
  if (is_refused) {
    dprintf(STDERR_FILENO, "pocketpod: %s: '%s'\n", refusal.reason.data(), refusal.file.data());
  }
  errno = is_refused ? EPERM : before;
  return !is_refused;
}

bool MayOpen(int folder, const char* name, int flags) {
  return Allows(PocketpodRefusesOpen, folder, name, flags);
}

bool MayRemove(int folder, const char* name, const char* verb) {
  return Allows(PocketpodRefusesRemoval, folder, name, verb);
}

// Returns the flags of open that matter in a mode of fopen.
int FlagsOf(const char* mode) {
  const auto has = [&](char letter) { return std::memchr(mode, letter, std::strcspn(mode, ",")); };
  if (mode[0] == 'r') return has('+') ? O_RDWR : O_RDONLY;
  return O_WRONLY | O_CREAT | (mode[0] == 'a' ? O_APPEND : O_TRUNC) | (has('x') ? O_EXCL : 0);
}

}  // namespace

// Evaluates to the function that would have been called without this library.
#define NEXT(name)                                           \
  [] {                                                       \
    static std::atomic<void*> next = nullptr;                \
    if (next == nullptr) next = dlsym(RTLD_NEXT, #name);     \
    return reinterpret_cast<decltype(&::name)>(next.load()); \
  }()

// Exports `function` under one of libc's names. Several of those mean the same on 64-bit Linux.
#define EXPORT(function, name) asm(".globl " #name "\n.set " #name ", " #function)

// In the ABIs of Linux, the optional mode of open arrives like any other argument.
#pragma GCC visibility push(default)
extern "C" {

int PocketpodOpenAt(int folder, const char* name, int flags, mode_t mode) {
  return MayOpen(folder, name, flags) ? NEXT(openat)(folder, name, flags, mode) : -1;
}
EXPORT(PocketpodOpenAt, openat);
EXPORT(PocketpodOpenAt, openat64);
EXPORT(PocketpodOpenAt, __openat_2);
EXPORT(PocketpodOpenAt, __openat64_2);

int PocketpodOpen(const char* name, int flags, mode_t mode) {
  return MayOpen(AT_FDCWD, name, flags) ? NEXT(open)(name, flags, mode) : -1;
}
EXPORT(PocketpodOpen, open);
EXPORT(PocketpodOpen, open64);
EXPORT(PocketpodOpen, __open_2);
EXPORT(PocketpodOpen, __open64_2);

int PocketpodCreat(const char* name, mode_t mode) {
  return PocketpodOpen(name, O_WRONLY | O_CREAT | O_TRUNC, mode);
}
EXPORT(PocketpodCreat, creat);
EXPORT(PocketpodCreat, creat64);

FILE* PocketpodFopen(const char* name, const char* mode) {
  return MayOpen(AT_FDCWD, name, FlagsOf(mode)) ? NEXT(fopen)(name, mode) : nullptr;
}
EXPORT(PocketpodFopen, fopen);
EXPORT(PocketpodFopen, fopen64);

FILE* PocketpodFreopen(const char* name, const char* mode, FILE* stream) {
  const int folder = name == nullptr ? fileno(stream) : AT_FDCWD;
  return MayOpen(folder, name, FlagsOf(mode)) ? NEXT(freopen)(name, mode, stream) : nullptr;
}
EXPORT(PocketpodFreopen, freopen);
EXPORT(PocketpodFreopen, freopen64);

int PocketpodTruncate(const char* name, off_t length) {
  return MayOpen(AT_FDCWD, name, O_WRONLY) ? NEXT(truncate)(name, length) : -1;
}
EXPORT(PocketpodTruncate, truncate);
EXPORT(PocketpodTruncate, truncate64);

int PocketpodFtruncate(int file, off_t length) {
  return MayOpen(file, nullptr, O_WRONLY) ? NEXT(ftruncate)(file, length) : -1;
}
EXPORT(PocketpodFtruncate, ftruncate);
EXPORT(PocketpodFtruncate, ftruncate64);

int PocketpodUnlinkAt(int folder, const char* name, int flags) {
  const bool is_rmdir = (flags & AT_REMOVEDIR) != 0;  // rmdir only works on an empty folder.
  if (!is_rmdir && !MayRemove(folder, name, "delete")) return -1;
  return NEXT(unlinkat)(folder, name, flags);
}
EXPORT(PocketpodUnlinkAt, unlinkat);

int PocketpodUnlink(const char* name) {
  return MayRemove(AT_FDCWD, name, "delete") ? NEXT(unlink)(name) : -1;
}
EXPORT(PocketpodUnlink, unlink);

int PocketpodRemove(const char* name) {
  return MayRemove(AT_FDCWD, name, "delete") ? NEXT(remove)(name) : -1;
}
EXPORT(PocketpodRemove, remove);

int PocketpodRenameAt2(int old_folder, const char* old_name, int new_folder, const char* new_name,
                       unsigned flags) {
  if ((flags & RENAME_NOREPLACE) == 0 && !MayRemove(new_folder, new_name, "replace")) return -1;
  if (!MayRemove(old_folder, old_name, "move")) return -1;
  return NEXT(renameat2)(old_folder, old_name, new_folder, new_name, flags);
}
EXPORT(PocketpodRenameAt2, renameat2);

int PocketpodRenameAt(int old_folder, const char* old_name, int new_folder, const char* new_name) {
  return PocketpodRenameAt2(old_folder, old_name, new_folder, new_name, 0);
}
EXPORT(PocketpodRenameAt, renameat);

int PocketpodRename(const char* old_name, const char* new_name) {
  return PocketpodRenameAt2(AT_FDCWD, old_name, AT_FDCWD, new_name, 0);
}
EXPORT(PocketpodRename, rename);

int PocketpodLinkAt(int old_folder, const char* old_name, int new_folder, const char* new_name,
                    int flags) {
  PocketpodNoteLink(old_folder, old_name, new_folder, new_name);
  return NEXT(linkat)(old_folder, old_name, new_folder, new_name, flags);
}
EXPORT(PocketpodLinkAt, linkat);

int PocketpodLink(const char* old_name, const char* new_name) {
  return PocketpodLinkAt(AT_FDCWD, old_name, AT_FDCWD, new_name, 0);
}
EXPORT(PocketpodLink, link);

int PocketpodChmodAt(int folder, const char* name, mode_t mode, int flags) {
  PocketpodNoteAge(folder, name);
  return NEXT(fchmodat)(folder, name, mode, flags);
}
EXPORT(PocketpodChmodAt, fchmodat);

int PocketpodChmod(const char* name, mode_t mode) {
  PocketpodNoteAge(AT_FDCWD, name);
  return NEXT(chmod)(name, mode);
}
EXPORT(PocketpodChmod, chmod);

int PocketpodChownAt(int folder, const char* name, uid_t owner, gid_t group, int flags) {
  PocketpodNoteAge(folder, name);
  return NEXT(fchownat)(folder, name, owner, group, flags);
}
EXPORT(PocketpodChownAt, fchownat);

int PocketpodUtimensAt(int folder, const char* name, const timespec* times, int flags) {
  PocketpodNoteAge(folder, name);
  return NEXT(utimensat)(folder, name, times, flags);
}
EXPORT(PocketpodUtimensAt, utimensat);
}
#pragma GCC visibility pop

}  // namespace pocketpod::file_guard
