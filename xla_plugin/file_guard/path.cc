#include "xla_plugin/file_guard/path.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace pocketpod::file_guard {

Path::Path(int folder, const char* name, bool follows_link) {
  if (Resolve(folder, name, follows_link ? 0 : O_NOFOLLOW)) return;
  const char* const slash = std::strrchr(name, '/');
  const char* const last = slash == nullptr ? name : slash + 1;
  std::snprintf(text_.data(), text_.size(), "%.*s.", static_cast<int>(last - name), name);
  if (last[0] == '\0' || !Resolve(folder, c_str(), 0) || !Push(last)) text_[0] = '\0';
}

bool Path::Resolve(int folder, const char* name, int flags) {
  const int file = openat(folder, name, O_PATH | O_CLOEXEC | flags);
  if (file < 0) return false;
  const ssize_t length = readlink(DescriptorName(file).c_str(), text_.data(), text_.size() - 1);
  close(file);
  // A pipe, a socket and the like have a name that is no path.
  text_[length > 0 && text_[0] == '/' ? length : 0] = '\0';
  return true;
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

DescriptorName::DescriptorName(int descriptor) {
  std::snprintf(text_.data(), text_.size(), "/proc/self/fd/%d", descriptor);
}

}  // namespace pocketpod::file_guard
