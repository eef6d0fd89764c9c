// Storage whose shards are the tiles of one whole array, which they share without a copy.

#ifndef XLA_PLUGIN_RUNTIME_TILES_H_
#define XLA_PLUGIN_RUNTIME_TILES_H_

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "xla_plugin/runtime/buffer.h"
#include "xla_plugin/runtime/shape.h"
#include "xla_plugin/runtime/storage.h"
#include "xla_plugin/runtime/tiling.h"

namespace pocketpod {

// Gives each device of a tiling its tile of `whole`, which nothing may write to or expose.
class Tiles : public Contents {
 public:
  Tiles(ShardRef whole, std::shared_ptr<const Tiling> tiling, Shape tile)
      : Contents(kPluginMemory),
        whole_(std::move(whole)),
        tiling_(std::move(tiling)),
        tile_(std::move(tile)) {}

  View Map(int shard_index) const override;

 private:
  // Maps the whole array only once, since that may take the engine and a copy.
  View MapWhole() const;

  ShardRef whole_;
  std::shared_ptr<const Tiling> tiling_;
  Shape tile_;
  mutable std::mutex mutex_;
  mutable std::optional<View> mapped_;
};

// Returns storage with a shard of `source` for each device of `tiling`, and does not wait. The
// shards are ready when the source is, have its error, and are uncomputed if it is.
std::shared_ptr<Storage> Split(const Buffer& source, std::shared_ptr<const Tiling> tiling,
                               const Shape& tile);

}  // namespace pocketpod

#endif  // XLA_PLUGIN_RUNTIME_TILES_H_
