#ifndef XLA_PLUGIN_FILE_GUARD_PATH_H_
#define XLA_PLUGIN_FILE_GUARD_PATH_H_

#include <array>
#include <climits>

namespace pocketpod::file_guard {

// An absolute path with no symlinks among its folders, or an empty one that stands for no file.
class Path {
 public:
  enum Link : bool { kKeepLink, kFollowLink };

  // `folder` and `name` are as for openat, and a null name stands for the open file `folder`
  // itself. The file need not exist, but its folder must.
  Path(int folder, const char* name, Link link);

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
  std::array<char, PATH_MAX> text_ = {};
};

}  // namespace pocketpod::file_guard

#endif  // XLA_PLUGIN_FILE_GUARD_PATH_H_
