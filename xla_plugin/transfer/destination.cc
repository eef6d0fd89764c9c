#include "xla_plugin/transfer/destination.h"

#include <algorithm>

namespace pocketpod::transfer {

void Destination::Add(std::span<std::byte> shard, std::shared_ptr<const void> owner) {
  if (shard.empty()) return;
  shards_.emplace_back(shard.data(), std::move(owner));
  starts_.push_back(bytes() + std::ssize(shard));
}

std::vector<iovec> Destination::Range(int64_t offset, int64_t length) const {
  std::vector<iovec> parts;
  size_t i = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
  for (const int64_t end = offset + length; offset < end; offset = starts_[++i]) {
    const auto size = static_cast<size_t>(std::min(end, starts_[i + 1]) - offset);
    parts.push_back({shards_[i].first + (offset - starts_[i]), size});
  }
  return parts;
}

void Destination::Fill(std::string_view bytes) const {
  for (const auto& [data, size] : Range(0, std::ssize(bytes))) {
    bytes.remove_prefix(bytes.copy(static_cast<char*>(data), size));
  }
}

}  // namespace pocketpod::transfer
