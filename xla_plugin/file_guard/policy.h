// Decides which changes to files a dry run may make: none that loses a file from before the run.
// Python's audit hook and the wrappers of libc's functions both ask here.

#ifndef XLA_PLUGIN_FILE_GUARD_POLICY_H_
#define XLA_PLUGIN_FILE_GUARD_POLICY_H_

#include <array>
#include <climits>
#include <cstdint>

namespace pocketpod::file_guard {

// pocketpod/file_guard/policy.py declares the same struct.
struct Refusal {
  // This is an error message that goes on with the file's name.
  std::array<char, 256> reason;
  std::array<char, PATH_MAX> file;
};

// Python calls these through ctypes. Each `folder` and `name` are as for openat.
#pragma GCC visibility push(default)
extern "C" {

// Guards the files that were made until that time of CLOCK_REALTIME. Zero stops the guard.
void PocketpodGuardSince(int64_t nanoseconds);

// Says whether the calling thread may change any file, and returns whether it could before.
bool PocketpodLiftGuard(bool is_lifted);

// Returns true, and fills `refusal`, if opening the file with these flags could lose its bytes.
bool PocketpodRefusesOpen(int folder, const char* name, int flags, Refusal* refusal);

// The same for taking away a file, a link, or a folder with all that it holds. The message gives
// `verb` as what was tried.
bool PocketpodRefusesRemoval(int folder, const char* name, const char* verb, Refusal* refusal);
}
#pragma GCC visibility pop

}  // namespace pocketpod::file_guard

#endif  // XLA_PLUGIN_FILE_GUARD_POLICY_H_
