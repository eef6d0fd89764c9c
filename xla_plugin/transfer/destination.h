#ifndef XLA_PLUGIN_TRANSFER_DESTINATION_H_
#define XLA_PLUGIN_TRANSFER_DESTINATION_H_

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace pocketpod::transfer {

// The memory that a pull fills. It keeps a buffer alive for each shard, in order.
class Destination {
 public:
  void Add(std::span<std::byte> shard, std::shared_ptr<const void> owner);

  int64_t bytes() const { return starts_.back(); }

  // Returns the memory for a range of the bytes.
  std::vector<iovec> Range(int64_t offset, int64_t length) const;

  // Copies `bytes` into the buffers. Its size must equal bytes().
  void Fill(std::string_view bytes) const;

 private:
  std::vector<std::pair<std::byte*, std::shared_ptr<const void>>> shards_;
  std::vector<int64_t> starts_ = {0};
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_DESTINATION_H_
