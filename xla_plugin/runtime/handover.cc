#include "xla_plugin/runtime/handover.h"

#include <cstdint>
#include <utility>

namespace pocketpod {
namespace {

thread_local ScopedBufferCapture* witness = nullptr;
thread_local ScopedProgramCapture* program_witness = nullptr;
thread_local ScopedUploadRedirect* adoption = nullptr;

}  // namespace

ScopedBufferCapture::ScopedBufferCapture(See see)
    : see_(std::move(see)), outer_(std::exchange(witness, this)) {}

ScopedBufferCapture::~ScopedBufferCapture() { witness = outer_; }

void ScopedBufferCapture::Show(const Buffer& buffer, int device_id) {
  if (witness != nullptr) witness->see_(buffer, device_id);
}

ScopedProgramCapture::ScopedProgramCapture() : outer_(std::exchange(program_witness, this)) {}

ScopedProgramCapture::~ScopedProgramCapture() { program_witness = outer_; }

void ScopedProgramCapture::Show(const std::shared_ptr<const Program>& program) {
  if (program_witness != nullptr) program_witness->latest_ = program;
}

ScopedUploadRedirect::ScopedUploadRedirect(const std::byte* first_mark,
                                           std::span<const ShardRef> windows)
    : first_mark_(first_mark), windows_(windows), outer_(std::exchange(adoption, this)) {}

ScopedUploadRedirect::~ScopedUploadRedirect() { adoption = outer_; }

const ShardRef* ScopedUploadRedirect::Claim(const std::byte* address) {
  if (adoption == nullptr) return nullptr;
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(adoption->first_mark_);
  if (offset / kMarkerBytes >= adoption->windows_.size()) return nullptr;
  ++adoption->claims_;
  return &adoption->windows_[offset / kMarkerBytes];
}

}  // namespace pocketpod
