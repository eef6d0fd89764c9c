#include "xla_plugin/runtime/scoped_hooks.h"

#include <cstdint>
#include <utility>

namespace pocketpod {
namespace {

thread_local ScopedBufferCapture* capture = nullptr;
thread_local ScopedProgramCapture* program_capture = nullptr;
thread_local ScopedUploadRedirect* redirect = nullptr;

}  // namespace

ScopedBufferCapture::ScopedBufferCapture(Callback callback)
    : callback_(std::move(callback)), outer_(std::exchange(capture, this)) {}

ScopedBufferCapture::~ScopedBufferCapture() { capture = outer_; }

void ScopedBufferCapture::Notify(const Buffer& buffer, int device_id) {
  if (capture != nullptr) capture->callback_(buffer, device_id);
}

ScopedProgramCapture::ScopedProgramCapture() : outer_(std::exchange(program_capture, this)) {}

ScopedProgramCapture::~ScopedProgramCapture() { program_capture = outer_; }

void ScopedProgramCapture::Notify(const std::shared_ptr<const CompiledProgram>& program) {
  if (program_capture != nullptr) program_capture->latest_ = program;
}

ScopedUploadRedirect::ScopedUploadRedirect(const std::byte* first_marker,
                                           std::span<const ShardRef> shards)
    : first_marker_(first_marker), shards_(shards), outer_(std::exchange(redirect, this)) {}

ScopedUploadRedirect::~ScopedUploadRedirect() { redirect = outer_; }

const ShardRef* ScopedUploadRedirect::Redirect(const std::byte* address) {
  if (redirect == nullptr) return nullptr;
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(redirect->first_marker_);
  if (offset / kMarkerBytes >= redirect->shards_.size()) return nullptr;
  ++redirect->redirect_count_;
  return &redirect->shards_[offset / kMarkerBytes];
}

}  // namespace pocketpod
