// Decides which changes to files a dry run may make: none that loses a file from before the run.
// Python's audit hook and the wrappers of libc's functions both ask here, just before each change.
// The policy assumes that a change which it allows is then made.

#ifndef XLA_PLUGIN_FILE_GUARD_POLICY_H_
#define XLA_PLUGIN_FILE_GUARD_POLICY_H_

#include <array>
#include <climits>
#include <cstdint>

namespace pocketpod::file_guard {

// pocketpod/file_guard/policy.py declares the same struct.
struct Refusal {
  // An error message, to which the caller appends the file's name.
  std::array<char, 256> reason;
  std::array<char, PATH_MAX> file;
};

// Python calls these through ctypes. Each `folder` and `name` are as for a Path.
#pragma GCC visibility push(default)
extern "C" {

// Starts guarding the files that were made until `start`, as a part of the run with that `id` if it
// still exists. Returns the id to give to child processes. See Run::Join.
int PocketpodStartGuard(int64_t start, int id);
void PocketpodStopGuard();

// Has the run append each name that it makes to the file `name`, so that a later run can adopt
// them. Those in caches need no adopting, and are left out.
void PocketpodKeepJournal(int folder, const char* name);

// Treats a file as one that this run has made, whatever its age.
void PocketpodAdopt(int folder, const char* name);

// Sets whether the calling thread may change any file, and returns the previous setting.
bool PocketpodLiftGuard(bool is_lifted);

// Returns true, and fills `refusal`, if opening the file with these flags could lose its bytes.
bool PocketpodRefusesOpen(int folder, const char* name, int flags, Refusal* refusal);

// Returns true, and fills `refusal`, if taking away this file, link or whole folder would lose an
// old file. The message gives `verb` as what was tried.
bool PocketpodRefusesRemoval(int folder, const char* name, const char* verb, Refusal* refusal);

// Notes that a file is old, before a chmod or a like change that could make it look new.
void PocketpodNoteAge(int folder, const char* name);

// Notes that a hard link is about to be made. The run may delete the link, but may not write to an
// old file through it.
void PocketpodNoteLink(int old_folder, const char* old_name, int new_folder, const char* new_name);
}
#pragma GCC visibility pop

}  // namespace pocketpod::file_guard

#endif  // XLA_PLUGIN_FILE_GUARD_POLICY_H_
