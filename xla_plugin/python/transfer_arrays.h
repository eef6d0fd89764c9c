// JAX's arrays at the two ends of a transfer. _native.pyi documents these classes.

#ifndef XLA_PLUGIN_PYTHON_TRANSFER_ARRAYS_H_
#define XLA_PLUGIN_PYTHON_TRANSFER_ARRAYS_H_

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "xla_plugin/python/python_program.h"
#include "xla_plugin/runtime/allocator.h"
#include "xla_plugin/runtime/block_recycler.h"
#include "xla_plugin/runtime/event.h"
#include "xla_plugin/runtime/shape.h"
#include "xla_plugin/runtime/storage.h"
#include "xla_plugin/transfer/manifest.h"
#include "xla_plugin/transfer/offer.h"
#include "xla_plugin/transfer/open_pulls.h"

namespace pocketpod::python {

// A transfer::Spec, together with the facts that only this end of the transfer knows.
struct LeafSpec {
  transfer::Spec spec;
  Shape tile;
  // Maps the id of one device that holds each tile to its slot. Empty for an array not on the pod.
  std::unordered_map<int, size_t> slot_of_device;
};

// A transfer::Manifest whose specs are LeafSpecs.
struct Tree {
  std::string names;
  std::string containers;
  std::vector<std::shared_ptr<LeafSpec>> specs;
  std::vector<uint32_t> leaves;

  const LeafSpec& leaf(size_t i) const { return *specs.at(leaves.at(i)); }
  transfer::Manifest ToManifest() const;
};

// The sending side of a transfer, which fills an offer.
class Outgoing {
 public:
  Outgoing(std::shared_ptr<const Tree> tree, std::shared_ptr<Allocator> allocator);

  const std::shared_ptr<transfer::Offer>& offer() const { return offer_; }

  void Share(const py::list& arrays, const py::function& is_ready);
  void Copy(size_t leaf, size_t slot, const py::array& values);
  void Fail(const std::string& message) { offer_->Fail({Code::kAborted, message}); }

 private:
  std::shared_ptr<const Tree> tree_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<transfer::Offer> offer_;
};

// The receiving side of a transfer. It owns memory for each tile, and all become ready at once.
class Incoming {
 public:
  Incoming(std::shared_ptr<const Tree> tree, BlockRecycler& memory);

  // Returns the pull that fills this memory. It may be called only once.
  transfer::Pull ToPull(uint64_t uuid, std::optional<transfer::Duration> timeout);

  py::list RedirectUploads(const py::function& put, const py::list& plans) const;
  bool Wait(transfer::Duration timeout) const;
  HostView Tile(size_t leaf, size_t slot) const;

 private:
  std::span<const ShardRef> Shards(size_t leaf) const;

  std::shared_ptr<const Tree> tree_;
  std::shared_ptr<Event> ready_ = std::make_shared<Event>();
  // Destroying the last copy of this fails the arrays, unless their pull has ended by then.
  std::shared_ptr<Event> promise_;
  std::vector<ShardRef> shards_;
  std::vector<size_t> first_shards_;
  transfer::Destination destination_;
};

}  // namespace pocketpod::python

#endif  // XLA_PLUGIN_PYTHON_TRANSFER_ARRAYS_H_
