// Ways between JAX's objects and ours behind them. jaxlib has none, so these ride on PJRT calls
// that it makes on the calling thread. Whoever uses one must check that those calls came.

#ifndef XLA_PLUGIN_RUNTIME_SCOPED_HOOKS_H_
#define XLA_PLUGIN_RUNTIME_SCOPED_HOOKS_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "xla_plugin/runtime/buffer.h"
#include "xla_plugin/runtime/engine.h"
#include "xla_plugin/runtime/storage.h"

namespace pocketpod {

// While it lives, it is shown each buffer that this thread asks whether it is deleted. jaxlib asks
// that of all of an array's buffers, to tell whether the array is ready.
class ScopedBufferCapture {
 public:
  using Callback = std::function<void(const Buffer& buffer, int device_id)>;

  explicit ScopedBufferCapture(Callback callback);
  ScopedBufferCapture(const ScopedBufferCapture&) = delete;
  ScopedBufferCapture& operator=(const ScopedBufferCapture&) = delete;
  ~ScopedBufferCapture();

  static void Notify(const Buffer& buffer, int device_id);

 private:
  Callback callback_;
  ScopedBufferCapture* outer_;
};

// While it lives, it is shown each program that this thread asks for its memory figures.
class ScopedProgramCapture {
 public:
  ScopedProgramCapture();
  ScopedProgramCapture(const ScopedProgramCapture&) = delete;
  ScopedProgramCapture& operator=(const ScopedProgramCapture&) = delete;
  ~ScopedProgramCapture();

  static void Notify(const std::shared_ptr<const CompiledProgram>& program);
  const std::shared_ptr<const CompiledProgram>& latest() const { return latest_; }

 private:
  std::shared_ptr<const CompiledProgram> latest_;
  ScopedProgramCapture* outer_;
};

// While it lives, an upload by this thread from the i-th mark gets the i-th window, ready or not.
// The marks are addresses from `first_mark` on, which are never read.
class ScopedUploadRedirect {
 public:
  static constexpr size_t kMarkerBytes = 16;

  ScopedUploadRedirect(const std::byte* first_marker, std::span<const ShardRef> shards);
  ScopedUploadRedirect(const ScopedUploadRedirect&) = delete;
  ScopedUploadRedirect& operator=(const ScopedUploadRedirect&) = delete;
  ~ScopedUploadRedirect();

  // Null for an ordinary upload.
  static const ShardRef* Redirect(const std::byte* address);
  size_t redirect_count() const { return redirect_count_; }

 private:
  const std::byte* first_marker_;
  std::span<const ShardRef> shards_;
  size_t redirect_count_ = 0;
  ScopedUploadRedirect* outer_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_SCOPED_HOOKS_H_
