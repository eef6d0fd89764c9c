#ifndef XLA_PLUGIN_TRANSFER_SELECTION_H_
#define XLA_PLUGIN_TRANSFER_SELECTION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "xla_plugin/transfer/manifest.h"
#include "xla_plugin/transfer/offer.h"

namespace pocketpod::transfer {

// The bytes that a pull gets: the tiles that it wants, one after another and each row-major. They
// are read out of the offer's own tiles in place, however those are cut.
class Selection {
 public:
  // The offer must be complete, and CheckMatch must have passed.
  Selection(std::shared_ptr<const Offer> offer, Manifest wanted);

  int64_t bytes() const { return starts_.back(); }

  // Visits a range of the bytes in order, in runs that are contiguous in memory.
  using Visit = std::function<void(std::string_view run)>;
  void ForEachRun(int64_t offset, int64_t length, const Visit& visit) const;

 private:
  // Runs of one length that lie at equal distances.
  struct Runs {
    std::string_view first;
    int64_t count = 1;
    int64_t stride = 0;
  };

  // Returns the next runs, from byte `offset` of the wanted tile at `origin` on.
  Runs RunsAt(size_t leaf, const std::vector<int64_t>& origin, int64_t offset) const;

  std::shared_ptr<const Offer> offer_;
  Manifest wanted_;
  // The offset at which each leaf starts, followed by the total size.
  std::vector<int64_t> starts_ = {0};
};

}  // namespace pocketpod::transfer

#endif  // XLA_PLUGIN_TRANSFER_SELECTION_H_
