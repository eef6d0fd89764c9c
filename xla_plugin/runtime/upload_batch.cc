#include "xla_plugin/runtime/upload_batch.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>

namespace pocketpod {
namespace {

// This is thread-local because PJRT has no argument that could carry the batch to the upload.
thread_local UploadBatch* innermost = nullptr;

}  // namespace

UploadBatch::UploadBatch(std::span<const std::span<const std::byte>> unchanging)
    : outer_(std::exchange(innermost, this)) {
  for (const std::span<const std::byte> range : unchanging) {
    const std::byte*& end = end_by_start_[range.data()];
    end = std::max(end, range.data() + range.size(), std::less());
  }
}

UploadBatch::~UploadBatch() { innermost = outer_; }

UploadBatch* UploadBatch::Covering(const std::byte* address) {
  if (innermost == nullptr) return nullptr;
  const auto after = innermost->end_by_start_.upper_bound(address);
  const bool covered =
      after != innermost->end_by_start_.begin() && std::less()(address, std::prev(after)->second);
  return covered ? innermost : nullptr;
}

ShardRef& UploadBatch::ShardOf(const StridedArray& array, const Shape& shape) {
  std::vector<Upload>& uploads = uploads_[array.data];
  for (Upload& upload : uploads) {
    if (upload.shape == shape && upload.strides == array.strides) return upload.shard;
  }
  return uploads.emplace_back(Upload{array.strides, shape, {}}).shard;
}

}  // namespace pocketpod
