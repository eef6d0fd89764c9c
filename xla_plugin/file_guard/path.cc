#include "xla_plugin/file_guard/path.h"

#include <fcntl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace pocketpod::file_guard {

// This opens nothing, so it also works in a process that has run out of descriptors.
Path::Path(int folder, const char* name, Link link) {
  // Each form starts with a folder, so there is one left when the last component is cut off.
  std::array<char, PATH_MAX> whole = {};
  int length = 0;
  if (name == nullptr) {
    length = std::snprintf(whole.data(), whole.size(), "/proc/self/fd/%d", folder);
  } else if (name[0] == '/') {
    length = std::snprintf(whole.data(), whole.size(), "/.%s", name);
  } else if (folder == AT_FDCWD) {
    length = std::snprintf(whole.data(), whole.size(), "./%s", name);
  } else {
    length = std::snprintf(whole.data(), whole.size(), "/proc/self/fd/%d/%s", folder, name);
  }
  if (length >= PATH_MAX || (name != nullptr && name[0] == '\0')) return;

  char* const slash = std::strrchr(whole.data(), '/');
  const char* const last = slash + 1;
  const bool names_folder = last[0] == '\0' || !std::strcmp(last, ".") || !std::strcmp(last, "..");
  if ((link == kFollowLink || names_folder) && realpath(whole.data(), text_.data())) return;
  *slash = '\0';
  if (names_folder || !realpath(whole.data(), text_.data()) || !Push(last)) text_[0] = '\0';
}

const char* Path::basename() const { return empty() ? c_str() : std::strrchr(c_str(), '/') + 1; }

bool Path::Contains(const Path& other) const {
  const size_t length = std::strlen(c_str());
  return length > 0 && std::strncmp(c_str(), other.c_str(), length) == 0 &&
         (other.text_[length] == '/' || other.text_[length] == '\0');
}

bool Path::Push(const char* name) {
  const size_t end = std::strcmp(c_str(), "/") == 0 ? 0 : std::strlen(c_str());
  const size_t added = std::strlen(name) + 1;
  if (empty() || end + added >= text_.size()) return false;
  text_[end] = '/';
  std::memcpy(&text_[end + 1], name, added);
  return true;
}

void Path::Pop() {
  if (!empty()) *std::strrchr(text_.data(), '/') = '\0';
}

}  // namespace pocketpod::file_guard
