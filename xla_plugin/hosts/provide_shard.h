#ifndef XLA_PLUGIN_HOSTS_PROVIDE_SHARD_H_
#define XLA_PLUGIN_HOSTS_PROVIDE_SHARD_H_

#include <cstddef>
#include <memory>

#include "xla_plugin/runtime/storage.h"
#include "xla_plugin/transfer/offer.h"

namespace pocketpod::hosts {

// Provides `shard` to `offer` once its values are ready, or fails the offer with their error.
void ProvideWhenReady(const std::shared_ptr<transfer::Offer>& offer, size_t leaf, size_t slot,
                      const ShardRef& shard);

}  // namespace pocketpod::hosts

#endif  // XLA_PLUGIN_HOSTS_PROVIDE_SHARD_H_
