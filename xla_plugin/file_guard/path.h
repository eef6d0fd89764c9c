#ifndef XLA_PLUGIN_FILE_GUARD_PATH_H_
#define XLA_PLUGIN_FILE_GUARD_PATH_H_

#include <array>
#include <climits>
#include <cstddef>

namespace pocketpod::file_guard {

// An absolute path without links in its folders, or an empty one that stands for no file. It needs
// no heap, since an allocator or a signal handler may open a file too.
class Path {
 public:
  // `folder` and `name` are as for openat. The file need not exist, but its folder must.
  Path(int folder, const char* name, bool follows_link);

  const char* c_str() const { return text_.data(); }
  bool empty() const { return text_[0] == '\0'; }
  const char* basename() const;

  // Returns whether `other` is this folder, or lies within it.
  bool Contains(const Path& other) const;

  // Adds a last component. Returns false, and changes nothing, if the path would be too long.
  bool Push(const char* name);
  // Drops the last component. The root's children become empty.
  void Pop();

 private:
  // Returns false if there is no such file.
  bool Resolve(int folder, const char* name, int flags);

  std::array<char, PATH_MAX> text_ = {};
};

// The name under which /proc shows an open file.
class DescriptorName {
 public:
  explicit DescriptorName(int descriptor);
  const char* c_str() const { return text_.data(); }

 private:
  std::array<char, 32> text_ = {};
};

}  // namespace pocketpod::file_guard

#endif  // XLA_PLUGIN_FILE_GUARD_PATH_H_
