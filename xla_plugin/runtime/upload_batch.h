#ifndef XLA_PLUGIN_RUNTIME_UPLOAD_BATCH_H_
#define XLA_PLUGIN_RUNTIME_UPLOAD_BATCH_H_

#include <cstddef>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "xla_plugin/runtime/shape.h"
#include "xla_plugin/runtime/storage.h"
#include "xla_plugin/runtime/strided.h"

namespace pocketpod {

// A thread's promise that some host memory does not change for as long as this object lives.
//
// PJRT uploads a replicated array once for each device. Within a batch, a second upload from an
// address is known to be a replica without reading it. Outside one, the address may hold new
// values, or a new temporary that jaxlib has allocated in place of its last.
class UploadBatch {
 public:
  explicit UploadBatch(std::span<const std::span<const std::byte>> unchanging);
  UploadBatch(const UploadBatch&) = delete;
  UploadBatch& operator=(const UploadBatch&) = delete;
  ~UploadBatch();

  // Returns this thread's innermost batch if its promise covers `address`, or else null.
  static UploadBatch* Covering(const std::byte* address);

  // Returns the shard of an earlier upload of `array`. It has no storage if there was none.
  ShardRef& ShardOf(const StridedArray& array, const Shape& shape);

 private:
  struct Upload {
    Strides strides;
    Shape shape;
    ShardRef shard;
  };

  UploadBatch* outer_;
  std::map<const std::byte*, const std::byte*> end_by_start_;
  std::unordered_map<const std::byte*, std::vector<Upload>> uploads_;
};

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_UPLOAD_BATCH_H_
