// Thread-local hooks that map JAX's arrays and executables to the plugin's objects, and back.
// jaxlib has no API for that, so the hooks intercept PJRT calls that it makes on the calling
// thread. Whoever uses one must check that the expected calls were made.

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

// While in scope, passes `callback` each buffer on which this thread calls PJRT_Buffer_IsDeleted.
// jaxlib calls that on all of an array's buffers to tell whether the array is ready.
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

// While in scope, records the latest program whose memory statistics this thread has asked for.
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

// While in scope, makes this thread's upload from the i-th marker alias the i-th shard, ready or
// not. Markers are addresses kMarkerBytes apart from `first_marker` on, and are never read.
class ScopedUploadRedirect {
 public:
  static constexpr size_t kMarkerBytes = 16;

  ScopedUploadRedirect(const std::byte* first_marker, std::span<const ShardRef> shards);
  ScopedUploadRedirect(const ScopedUploadRedirect&) = delete;
  ScopedUploadRedirect& operator=(const ScopedUploadRedirect&) = delete;
  ~ScopedUploadRedirect();

  // Returns the shard for an upload from `address`, or null if that is not a marker.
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
